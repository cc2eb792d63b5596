"""How much of the chip's memory the cache may take."""

from __future__ import annotations

from collections.abc import Mapping

from bedplate.plugin import (
    BudgetItem,
    Config,
    DeviceError,
    MemoryBudget,
    RunStep,
    SequenceShape,
    format_bytes,
)
from bedplate_ascend.device import AscendDevice
from bedplate_ascend.errors import explaining_memory

# Attention works through long contexts a few at a time, so more would only make the start slow.
_MOST_LONG_DECODES = 32


def measure_use(
    config: Config, device: AscendDevice, weights_bytes: int, run_step: RunStep
) -> dict[str, int]:
    """Run the largest steps, and return what is taken at their peak."""
    npu, settings = device.npu, config.settings
    held_bytes = device.memory().used_bytes
    npu.empty_cache()
    npu.reset_peak_memory_stats()
    remedy = "Lower max_num_batched_tokens, max_num_seqs or max_model_len."
    with explaining_memory("in the largest step", remedy):
        run_step()
        # Fresh prompts and decodes have kernels, masks and scratch of their own.
        longest = config.max_model_len
        run_step([SequenceShape(query_len=min(longest, settings.max_num_batched_tokens))])
        decode = SequenceShape(query_len=1, cached_len=longest - 1)
        if config.model.task == "generate":
            run_step([decode] * min(settings.max_num_seqs, _MOST_LONG_DECODES))
    use = {
        "weights": weights_bytes,
        "buffers": max(0, held_bytes - weights_bytes),
        "activations": max(0, npu.max_memory_allocated() - held_bytes),
        # Read while the kernels' own scratch is still there.
        "outside torch": device.outside_torch_bytes(),
    }
    npu.empty_cache()
    free_bytes = device.memory().free_bytes
    # The host's free memory drifts by more than a small model weighs, and no budget rests on that.
    if free_bytes >= device.opening_free_bytes and not device.is_rc_mode:
        raise DeviceError(
            f"Free memory was {format_bytes(device.opening_free_bytes)} before the model loaded "
            f"and is {format_bytes(free_bytes)} after, so another process freed some "
            "and the measurement is void. Start again once the chip's other users are steady."
        )
    return use


def itemise_memory(
    total_bytes: int, use: Mapping[str, int], *, utilization: float, workspace_share: float
) -> MemoryBudget:
    """The vendor's kernels allocate scratch as they are called, so a share is kept for them."""
    requested_bytes = int(total_bytes * utilization)
    spare_bytes = max(0, requested_bytes - sum(use.values()))
    sizes = {
        **use,
        "left by memory_utilization": total_bytes - requested_bytes,
        "workspace": spare_bytes - int(spare_bytes * (1 - workspace_share)),
    }
    items = tuple(BudgetItem(name=name, size_bytes=size) for name, size in sizes.items() if size)
    return MemoryBudget(total_bytes=total_bytes, items=items)
