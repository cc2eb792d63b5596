"""One Ascend chip, taken by this process."""

from __future__ import annotations

import os
from collections.abc import Container, Mapping
from importlib import import_module
from typing import Any

from bedplate.plugin import (
    Config,
    Device,
    DeviceError,
    MemoryReading,
    OutOfMemoryError,
    Placement,
    Profiler,
    format_bytes,
)
from bedplate_ascend.discovery import INSTALL_ADVICE
from bedplate_ascend.profiler import AscendProfiler

SOC_VERSIONS_310P = range(200, 206)
SOC_VERSIONS_A2_A3 = (*range(220, 226), *range(250, 257))


def environment(config: Config) -> dict[str, str]:
    # Left to `import torch`, a torch_npu that does not load would hide the reason.
    variables = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    # Level 2, which the vendor recommends for speed, makes a capture fail.
    if not config.settings.enforce_eager and os.environ.get("TASK_QUEUE_ENABLE") == "2":
        variables["TASK_QUEUE_ENABLE"] = "1"
    return variables


class AscendDevice(Device):
    torch_device = "npu"  # the one that this thread has set
    collective_backend = "hccl"
    profiler_activities = ("CPU", "NPU")
    is_rc_mode = False
    """The chip shares the host's memory."""

    def __init__(self, config: Config, placement: Placement, soc_versions: Container[int]) -> None:
        self.npu = npu = _import_sdk().npu
        try:
            npu.set_device(f"npu:{placement.local_rank}")
        except RuntimeError as error:
            raise DeviceError(
                f"Cannot take Ascend chip {placement.local_rank}: {_first_line(error)}. "
                "Check npu-smi, and choose a free chip with ASCEND_RT_VISIBLE_DEVICES."
            ) from error
        _confirm_chip(npu, str(config.settings.device), soc_versions)
        # Some chips would otherwise compile a kernel for each new shape.
        npu.set_compile_mode(jit_compile=False)
        npu.config.allow_internal_format = True
        self.cann_version: str = import_module("torch_npu.npu.utils").get_cann_version()
        npu.empty_cache()
        opening = self.memory()
        self.opening_free_bytes = opening.free_bytes
        _check_room(opening, config.settings.memory_utilization, self.is_rc_mode)

    def memory(self) -> MemoryReading:
        free_bytes, total_bytes = self.npu.mem_get_info()
        return MemoryReading(
            total_bytes=total_bytes, free_bytes=free_bytes, used_bytes=self.npu.memory_allocated()
        )

    def outside_torch_bytes(self) -> int:
        """Return what the runtime, foreign pools and other processes hold."""
        memory = self.memory()
        return max(0, memory.total_bytes - memory.free_bytes - int(self.npu.memory_reserved()))

    def synchronize(self) -> None:
        self.npu.synchronize()

    def trim(self) -> None:
        self.npu.empty_cache()

    def profiler(self) -> Profiler:
        return AscendProfiler(self.profiler_activities)

    def seed(self, seed: int) -> None:
        self.npu.manual_seed(seed)

    def describe(self) -> Mapping[str, str]:
        return {"chip": self.npu.get_device_name(), "CANN": self.cann_version or "unknown"}

    def close(self) -> None:
        self.npu.empty_cache()


def _import_sdk() -> Any:
    try:
        import torch_npu
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(
            f"torch_npu does not load: {_first_line(error)}. {INSTALL_ADVICE} "
            "Source their set_env.sh scripts first."
        ) from error
    return torch_npu


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _confirm_chip(npu: Any, device_name: str, soc_versions: Container[int]) -> None:
    version = npu.get_soc_version()
    if version not in soc_versions:
        advice = "Bedplate has no device for it."
        if version in SOC_VERSIONS_310P:
            advice = "Use device 'npu310p', from bedplate-npu310p."
        elif version in SOC_VERSIONS_A2_A3:
            advice = "Use device 'npu', from bedplate-xlite."
        raise DeviceError(
            f"Device {device_name!r} does not run on this chip, an {npu.get_device_name()} "
            f"(SoC version {version}). {advice}"
        )


def _check_room(memory: MemoryReading, utilization: float, is_rc_mode: bool) -> None:
    requested_bytes = int(memory.total_bytes * utilization)
    if memory.free_bytes < requested_bytes:
        share = 100 * memory.free_bytes // memory.total_bytes / 100
        culprit = "other programs on the host" if is_rc_mode else "the process that npu-smi lists"
        alternative = f", or set memory_utilization to {share} or less" if share else ""
        raise OutOfMemoryError(
            f"memory_utilization={utilization} asks for {format_bytes(requested_bytes)} of the "
            f"Ascend chip, but only {format_bytes(memory.free_bytes)} is free. "
            f"Stop {culprit}{alternative}."
        )
