"""Trying ATB's kernels at start-up. torch_npu has their names even where they cannot run."""

from __future__ import annotations

import re

import torch
import torch_npu

from bedplate.plugin import AttentionSpec, DeviceError, Logger, Step
from bedplate_npu310p.attention import attend, build_metadata
from bedplate_npu310p.cache import make_pages
from bedplate_npu310p.masks import FixedMasks, make_fixed_masks

_LEAST_CANN = (9, 1)
_FIXED_MASK_CALLS = ("_npu_flash_attention_v3", "_npu_paged_attention_splitfuse_v2")
_ROWS = 128
_UNALIGNED_CONTEXT = 17 * _ROWS + 70
"""Longer than the fixed mask, and no multiple of a tile."""
_SPEC = AttentionSpec(num_heads=1, num_kv_heads=1, head_size=128, scale=1)


def choose_masks(wanted: str, cann_version: str, torch_device: str) -> FixedMasks | None:
    """Return the fixed masks if they are wanted and work. Attention has run, in any case."""
    try:
        _try_attention(None, torch_device)
    except OSError as error:
        raise DeviceError(
            f"The 310P's attention kernels do not load: {str(error).rstrip('.')}. Install NNAL, "
            "which has libatb.so, and source its set_env.sh."
        ) from error
    if wanted == "tiled":
        return None
    problem = _why_no_fixed_masks(cann_version, is_demanded=wanted == "fixed")
    if problem is None:
        masks = make_fixed_masks(torch_device)
        try:
            _try_attention(masks, torch_device)
            if _is_causal(masks, torch_device):
                return masks
        except RuntimeError as error:
            raise DeviceError(
                f"The 310P's attention refused the fixed masks ({error}). "
                "Set npu310p.masks to tiled."
            ) from error
        problem = "a token attended to a later one"
    if wanted == "fixed":
        raise DeviceError(
            f"npu310p.masks=fixed does not work here ({problem}). "
            "It needs CANN 9.1 or later. Upgrade, or leave the option out."
        )
    Logger("npu310p").info(f"Masks are tiled: {problem}")
    return None


def _why_no_fixed_masks(cann_version: str, *, is_demanded: bool) -> str | None:
    """They cannot be tried: a refusal ends the queue's thread, and no later op runs."""
    if not all(hasattr(torch_npu, name) for name in _FIXED_MASK_CALLS):
        return "this torch_npu lacks the calls for fixed ones"
    if not (found := re.search(r"(\d+)\.(\d+)", cann_version)):
        return None if is_demanded else "CANN's version cannot be read"
    return f"CANN is {cann_version}" if (int(found[1]), int(found[2])) < _LEAST_CANN else None


def _try_attention(masks: FixedMasks | None, torch_device: str) -> None:
    size = _SPEC.head_size
    cache = make_pages(1, _ROWS, size, torch_device), make_pages(1, _ROWS, size, torch_device)
    x = torch.zeros(2, size, dtype=torch.float16, device=torch_device)
    for cached_len in (0, 2):
        step = Step(
            token_ids=[0, 0], query_lens=[2], cached_lens=[cached_len], block_tables=[[0]], rows=[]
        )
        metadata = build_metadata(
            step, torch_device, block_size=_ROWS, kernel_block_size=_ROWS, fixed_masks=masks
        )
        attend(x, x, x, metadata, cache, _SPEC)
    torch_npu.npu.synchronize()


def _is_causal(masks: FixedMasks, torch_device: str) -> bool:
    """On some CANN releases, a long chunk that ends inside a tile has seen later tokens."""
    size, (whole_blocks, count) = _SPEC.head_size, divmod(_UNALIGNED_CONTEXT, _ROWS)
    cache = make_pages(2, _ROWS, size, torch_device), make_pages(2, _ROWS, size, torch_device)
    step = Step(
        token_ids=[0] * count,
        query_lens=[count],
        cached_lens=[whole_blocks * _ROWS],
        block_tables=[[0] * whole_blocks + [1]],
        rows=[],
    )
    metadata = build_metadata(
        step, torch_device, block_size=_ROWS, kernel_block_size=_ROWS, fixed_masks=masks
    )
    values = torch.zeros(count, size, dtype=torch.float16)
    zeros = values.to(torch_device)
    values[-1] = 1000
    mixed = attend(zeros, zeros, values.to(torch_device), metadata, cache, _SPEC).cpu()
    return not mixed[:-1].any()
