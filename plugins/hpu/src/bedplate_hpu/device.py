"""One Gaudi card, taken by this process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bedplate.plugin import (
    AttentionSpec,
    Capabilities,
    Device,
    DeviceError,
    EncoderAttentionSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    Mamba2Spec,
    MemoryReading,
    Placement,
)
from bedplate_hpu.options import HpuOptions
from bedplate_hpu.probe import INSTALL_ADVICE

LAYOUT = "hpu-flat"
_MOST_IMAGE_TOKENS = 16384


class HpuDevice(Device):
    torch_device = "hpu"
    capabilities = Capabilities(
        dtypes=("bfloat16",),
        kv_cache_dtypes=("bfloat16", "fp8"),
        quantizations=("fp8",),
        schemes=("fp8",),
        layers=(
            AttentionSpec,
            LatentAttentionSpec,
            EncoderAttentionSpec,
            GatedDeltaSpec,
            Mamba2Spec,
        ),
        cache_layout=LAYOUT,
    )
    collective_backend = "hccl"
    profiler_activities = ("CPU", "HPU")

    def __init__(self, options: HpuOptions, placement: Placement) -> None:
        step = options.image_bucket_step
        self.image_buckets = tuple(range(step, step + _MOST_IMAGE_TOKENS, step))
        sdk = _import_sdk(options)
        self._hpu, self._core, self._is_lazy = sdk.hpu, sdk.core, options.mode == "lazy"
        if not self._hpu.is_available():
            raise DeviceError(
                "The Gaudi software sees no card. Check hl-smi and HABANA_VISIBLE_MODULES; in "
                "Docker, start the container with --runtime=habana."
            )
        if placement.world_size > 1:
            from habana_frameworks.torch.distributed.hccl import initialize_distributed_hpu

            initialize_distributed_hpu(placement.world_size, placement.rank, placement.local_rank)
        try:
            self._hpu.init()
        except RuntimeError as error:
            if "Device acquire failed" not in str(error):
                raise
            raise DeviceError(
                "No Gaudi card is free: a card serves one process at a time. Stop the process "
                "that hl-smi lists, or choose another card with HABANA_VISIBLE_MODULES."
            ) from error
        self.card: str = self._hpu.get_device_name()

    def prepare_for_fp8(self) -> None:
        """Call it before any weight reaches the card. Release 1.19 has the second name."""
        (getattr(self._core, "hpu_inference_set_env", None) or self._core.hpu_set_inference_env)()

    def flush(self) -> None:
        if self._is_lazy:  # Without it, the bridge gets a lazy collective wrong.
            self._core.mark_step()

    def memory(self) -> MemoryReading:
        free_bytes, total_bytes = self._hpu.mem_get_info()
        return MemoryReading(
            total_bytes=total_bytes, free_bytes=free_bytes, used_bytes=total_bytes - free_bytes
        )

    def reset_peak(self) -> None:
        self._hpu.reset_peak_memory_stats()

    def peak_bytes(self) -> int:
        return int(self._hpu.max_memory_allocated())

    def synchronize(self) -> None:
        self._hpu.synchronize()

    def seed(self, seed: int) -> None:
        self._hpu.random.manual_seed_all(seed)

    def describe(self) -> Mapping[str, str]:
        return {"card": self.card}


def _import_sdk(options: HpuOptions) -> Any:
    try:
        import habana_frameworks.torch as ht
        from habana_frameworks.torch.utils.internal import is_lazy
    except (ImportError, OSError, AssertionError, RuntimeError) as error:
        of_lazy = ", and in lazy mode only with Intel's own" if options.mode == "lazy" else ""
        raise DeviceError(
            f"habana_frameworks.torch does not load: {str(error).rstrip('.')}. It works only with "
            f"the torch that it was built for{of_lazy}. {INSTALL_ADVICE}"
        ) from error
    if is_lazy() != (options.mode == "lazy"):
        raise DeviceError(
            f"hpu.mode is {options.mode!r}, but this process loaded the Gaudi software in another "
            "mode. Leave `executor` unset, so that the worker gets a process of its own."
        )
    return ht
