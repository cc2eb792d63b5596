"""The SDK's calls that take, measure and drive the card."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from bedplate_testing.simulation import SimulatedDevice, require


class LazyQueue:
    """Counts a compile for each run of ops that has not been launched at these shapes before."""

    def __init__(self, device: SimulatedDevice) -> None:
        self._device = device
        self._pending: list[Hashable] = []
        self._compiled: set[tuple[Hashable, ...]] = set()

    def queued(self, work: Hashable) -> None:
        self._pending.append(work)

    def awaited(self) -> None:
        graph = tuple(self._pending)
        self._pending.clear()
        self._device.traffic.launches += bool(graph) and self._device.launching
        if graph and graph not in self._compiled:
            self._compiled.add(graph)
            self._device.compiles += 1


class Card:
    """The methods after `reset` have the SDK's names and signatures."""

    def __init__(self, simulated: SimulatedDevice) -> None:
        self.simulated = simulated
        self._queue = LazyQueue(simulated)
        self._busy = False
        self._lazy = False
        self._is_in_graph = False
        self._ops_at_mark = 0
        self._claim: object = None
        self.name = "GAUDI2"
        simulated.out_of_memory = self._allocation_failure
        simulated.before_collective = self._check_collective
        simulated.widens_products = True

    @contextmanager
    def using_workspace(self) -> Iterator[None]:
        """What is allocated in the block is a graph's scratch memory."""
        self._is_in_graph = True
        try:
            yield
        finally:
            self._is_in_graph = False

    def reset(self, *, name: str, busy: bool) -> None:
        """Read the mode, as the real bridge does only once, when it is imported."""
        self.name, self._busy = name, busy
        self._lazy = os.environ.get("PT_HPU_LAZY_MODE", "0") != "0"
        self.simulated.watcher = self._queue if self._lazy else None
        self.simulated.is_fusing = self._lazy
        if busy:
            # The first tensor takes the card too, if `init` has not.
            self.simulated.capacity_bytes = 0

    def is_lazy(self) -> bool:
        return self._lazy

    def is_available(self) -> bool:
        return True

    def device_count(self) -> int:
        return 1

    def init(self) -> None:
        # Without a list of visible modules, the real one takes any free card instead.
        module = os.environ.get("HABANA_VISIBLE_MODULES") and os.environ.get("HLS_MODULE_ID")
        if module and self._claim is None and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            self._claim = self.simulated.claim(f"gaudi-{int(module)}")
            self._busy = self._busy or self._claim is None
        if self._busy:
            raise RuntimeError("synStatus=8 [Device not found] Device acquire failed.")

    def get_device_name(self, device: object = None) -> str:
        self.init()
        return self.name

    def mark_step(self, device_str: str = "", sync: bool = False) -> None:
        self._ops_at_mark = self.simulated.num_ops
        if self._lazy:
            self._queue.awaited()

    def hpu_inference_set_env(self, model: object = None) -> None:
        """The real one turns on the compiler's passes for inference."""

    def synchronize(self) -> None:
        self.init()
        self.mark_step()

    def memory_stats(self, device: object = None) -> dict[str, int]:
        self.init()
        return {
            "Limit": self.simulated.capacity_bytes,
            "InUse": self.simulated.allocated_bytes,
            "MaxInUse": self.simulated.peak_bytes,
        }

    def mem_get_info(self, device: object = None) -> tuple[int, int]:
        stats = self.memory_stats()
        return stats["Limit"] - stats["InUse"], stats["Limit"]

    def memory_allocated(self, device: object = None) -> int:
        return self.memory_stats()["InUse"]

    def max_memory_allocated(self, device: object = None) -> int:
        return self.memory_stats()["MaxInUse"]

    def reset_peak_memory_stats(self, device: object = None) -> None:
        self.init()
        self.simulated.reset_peak()

    def manual_seed_all(self, seed: int) -> None:
        self.simulated.generator.manual_seed(seed)

    @contextmanager
    def env_setting(self, var: str, val: bool) -> Iterator[None]:
        if var.upper() != "PT_COMPILE_ONLY_MODE":
            raise KeyError(f"get_{var.lower()}")
        launching = self.simulated.launching
        self.simulated.launching = not val
        # No `finally`: after an exception the real one leaves the setting changed too.
        yield
        self.simulated.launching = launching

    def initialize_distributed_hpu(
        self, world_size: int | None = None, rank: int | None = None, local_rank: int | None = None
    ) -> tuple[int, int, int]:
        self.simulated.offer_collectives("hccl")
        given = {"WORLD_SIZE": world_size, "RANK": rank, "LOCAL_RANK": local_rank}
        if None not in given.values():
            os.environ.update({name: str(value) for name, value in given.items()})
        world_size = int(os.environ.get("WORLD_SIZE", "1"))
        rank, local_rank = (int(os.environ.get(name, "-1")) for name in ("RANK", "LOCAL_RANK"))
        if world_size > 1 and local_rank >= 0 and "HLS_MODULE_ID" not in os.environ:
            modules = os.environ.get("HABANA_VISIBLE_MODULES", "0,1,2,3,4,5,6,7").split(",")
            if local_rank >= len(modules):
                raise AssertionError(f"HABANA_VISIBLE_MODULES has no card for rank {local_rank}.")
            os.environ["HLS_MODULE_ID"] = modules[local_rank]
        return world_size, rank, local_rank

    def _check_collective(self) -> None:
        """The real bridge goes wrong without a word."""
        is_marked = self._ops_at_mark == self.simulated.num_ops
        require(is_marked or not self._lazy, "A lazy collective needs a mark_step just before it.")

    def _allocation_failure(self, size_bytes: int) -> Exception:
        self.init()
        if self._is_in_graph:
            return RuntimeError(f"workspace Allocation of size ::{size_bytes} failed!")
        return RuntimeError(
            f"[Rank:0] FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::{size_bytes} "
            f"({size_bytes / 2**20:g})MB"
        )
