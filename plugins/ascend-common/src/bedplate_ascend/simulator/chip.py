"""The chip's state, and the calls of `torch.npu` that take, measure and drive it."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bedplate.plugin import DeviceError, format_bytes
from bedplate_ascend.simulator.options import AscendSimulatorOptions
from bedplate_testing.simulation import SimulatedDevice, active_device, require

# Far less than on a card, so that a small simulated chip still has room for a model.
RUNTIME_BYTES = 2 << 20
ATB_BYTES = 4 << 20

_NAMES = {
    **dict(enumerate(("310P1", "310P2", "310P3", "310P4", "310P5", "310P7"), start=200)),
    **dict(enumerate(("910B1", "910B2", "910B2C", "910B3", "910B4", "910B4-1"), start=220)),
    **dict(enumerate(("910_9391", "910_9392", "910_9381", "910_9382"), start=250)),
    **dict(enumerate(("910_9372", "910_9362", "910_9363"), start=254)),
}


class InternalFormatSwitch:
    """`torch.npu.config`. Like the real one it cannot be read; unlike it, it notices a typo."""

    def __init__(self, chip: Chip) -> None:
        vars(self)["_chip"] = chip

    def __setattr__(self, name: str, value: bool) -> None:
        if name != "allow_internal_format":
            raise AttributeError(f"torch.npu.config has no setting {name!r}.")
        vars(self)["_chip"].allows_internal_format = bool(value)


@dataclass(frozen=True)
class Stream:
    npu_stream: int = 0x5EA0


class _Departure:
    """Watches for the next op, and has the neighbour leave then."""

    def __init__(self, chip: Chip) -> None:
        self._chip = chip

    def queued(self, work: Hashable) -> None:
        self._chip.simulated.watcher = None
        self._chip.hold("neighbour", 0)

    def awaited(self) -> None:
        pass


class Chip:
    """The methods from `is_available` on have the SDK's names and signatures."""

    def __init__(self, simulated: SimulatedDevice) -> None:
        self.simulated = simulated
        self._held: dict[Hashable, int] = {}
        """Bytes outside torch's allocator, by who holds them."""
        simulated.out_of_memory = self._allocation_failure
        simulated.surcharge = self._rearranging
        self.reset(AscendSimulatorOptions())

    def reset(self, options: AscendSimulatorOptions) -> None:
        self.options = options
        self.index = 0
        """The others of its machine are other processes'."""
        self.is_310p = 200 <= options.soc_version <= 205
        self.allows_internal_format = False
        self.compiles_just_in_time = self.is_310p
        self.first_rotary_table: Tensor | None = None
        self._selected = False
        self._references = 1
        """CANN's count of those who have set the chip. torch_npu is the first."""
        self._queue_failure: str | None = None
        self.simulated.launching = True
        self.simulated.watcher = None
        self.simulated.missing_dtypes = (torch.bfloat16,) if self.is_310p else ()
        self.simulated.missing_ops = ("aten::index_fill_",) if self.is_310p else ()
        self._held |= {"runtime": RUNTIME_BYTES, "atb": 0}
        self.hold("neighbour", options.neighbour)

    def hold(self, holder: Hashable, size_bytes: int) -> None:
        """Set how much of the chip `holder` keeps from torch's allocator."""
        self._held[holder] = size_bytes
        if not size_bytes:
            del self._held[holder]
        # The first tensor takes the chip too, if `set_device` has not.
        usable_bytes = 0 if self.options.busy else self.options.memory
        self.simulated.capacity_bytes = usable_bytes - sum(self._held.values())

    def allocate_outside_torch(self, owner: object, size_bytes: int) -> bool:
        """Take memory until `owner` dies. Return whether there was enough."""
        if size_bytes > self.mem_get_info()[0]:
            return False
        holder = object()
        self.hold(holder, size_bytes)
        weakref.finalize(owner, self.hold, holder, 0)
        return True

    def load_atb(self) -> None:
        if not self.options.nnal:
            raise OSError(None, "libatb.so is missing. Install NNAL and source its set_env.sh.")
        self.hold("atb", ATB_BYTES)

    def end_queue(self, failure: str) -> None:
        """Fail on the queue's thread, which ends it. One later call says so, and no op runs."""
        if self.simulated.launching:
            self._queue_failure, self.simulated.launching = failure, False

    def count_references(self, index: int, change: int) -> int:
        """`aclrtSetDevice` adds one, and `aclrtResetDevice` takes one. Return CANN's status."""
        if index == self.index and self._references:
            self._references += change
        return 0

    def _rearranging(self, name: str, arguments: Sequence[Any]) -> int:
        """A 310P's matrix unit reads NZ, so a weight in any other format is converted each time."""
        if not self.is_310p or name not in ("aten::mm", "aten::addmm"):
            return 0
        weight = arguments[1 if name == "aten::mm" else 2]
        return 0 if hasattr(weight.untyped_storage(), "npu_format") else 2 * int(weight.nbytes)

    def _open(self, device: object = None) -> None:
        index = torch.device(device).index if isinstance(device, str | torch.device) else device
        require(
            index in (None, self.index), f"aclrtSetDevice failed with 107001: no device {index}."
        )
        require(not self.options.busy, "aclrtSetDevice failed with 507033: the device is in use.")
        require(self._references > 0, "107002: the context is null, since the device was reset.")

    def _allocation_failure(self, size_bytes: int) -> Exception:
        free_bytes, total_bytes = self.mem_get_info()
        return torch.OutOfMemoryError(
            f"NPU out of memory. Tried to allocate {format_bytes(size_bytes)} (NPU 0; "
            f"{format_bytes(total_bytes)} total capacity; {format_bytes(self.memory_allocated())} "
            f"already allocated; {format_bytes(free_bytes)} free)"
        )

    def is_available(self) -> bool:
        return True

    def device_count(self) -> int:
        return 1

    def set_device(self, device: object) -> None:
        self._open(device)
        if not self._selected:
            # Starting the runtime overwrites a mode that was chosen too early.
            self.compiles_just_in_time = self.is_310p
        self._selected = True

    def synchronize(self, device: object = None) -> None:
        self._open(device)
        require(not self.simulated.capturing, "Cannot synchronize a stream during its capture.")
        failure, self._queue_failure = self._queue_failure, None
        require(failure is None, f"The Inner error is reported as above: {failure}")

    def current_stream(self, device: object = None) -> Stream:
        self._open(device)
        return Stream()

    def get_soc_version(self) -> int:
        self._open()
        return self.options.soc_version

    def get_cann_version(self, module: str = "CANN") -> str:
        return "" if self.options.hides_cann else f"{self.options.cann}.0"

    def get_device_name(self, device_name: object = None) -> str:
        self._open(device_name)
        return f"Ascend{_NAMES.get(self.options.soc_version, '')}"

    def set_compile_mode(self, jit_compile: bool = False) -> None:
        self.compiles_just_in_time = jit_compile

    def manual_seed(self, seed: int) -> None:
        self.simulated.generator.manual_seed(seed)

    def mem_get_info(self, device: object = None) -> tuple[int, int]:
        self._open(device)
        free_bytes = self.simulated.capacity_bytes - self.simulated.allocated_bytes
        return max(0, free_bytes), self.options.memory

    def memory_allocated(self, device: object = None) -> int:
        return self.simulated.allocated_bytes

    def memory_reserved(self, device: object = None) -> int:
        # The simulated allocator keeps nothing in reserve.
        return self.simulated.allocated_bytes

    def max_memory_allocated(self, device: object = None) -> int:
        return self.simulated.peak_bytes

    def memory_stats(self, device: object = None) -> dict[str, int]:
        return {
            "allocated_bytes.all.current": self.memory_allocated(),
            "allocated_bytes.all.peak": self.max_memory_allocated(),
            "reserved_bytes.all.current": self.memory_reserved(),
        }

    def reset_peak_memory_stats(self, device: object = None) -> None:
        self.simulated.reset_peak()
        if self.options.neighbour_leaves:
            self.simulated.watcher = _Departure(self)

    def empty_cache(self) -> None:
        require(not self.simulated.capturing, "Cannot empty the allocator during a capture.")


@cache
def active_chip() -> Chip:
    """Return the chip that this process's simulated device stands for."""
    device = active_device()
    if device is None or device.name != "npu":
        raise DeviceError("This process does not simulate an Ascend chip.")
    return Chip(device)
