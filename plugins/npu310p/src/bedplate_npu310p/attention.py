"""Choosing among ATB's attention kernels, and giving each what it wants."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
import torch_npu
from torch import Tensor

from bedplate.plugin import AttentionSpec, Step
from bedplate_npu310p.blocks import split_table
from bedplate_npu310p.masks import FixedMasks, tiled_mask


class Metadata(NamedTuple):
    kind: Literal["decode", "fresh", "chunked"]
    slots: Tensor
    block_table: Tensor
    context_lens: Tensor
    query_lens: Tensor
    """On the host, where ATB reads it."""
    mask: Tensor | None
    is_mask_fixed: bool
    window_masks: Mapping[int, Tensor]
    """For each sliding window that some sequence has outgrown."""
    angles: tuple[tuple[str, Tensor], ...] = ()
    """Each rotary table's name, and its rows for this step."""


def build_metadata(
    step: Step,
    torch_device: str,
    *,
    block_size: int,
    kernel_block_size: int,
    fixed_masks: FixedMasks | None,
    windows: Collection[int] = (),
) -> Metadata:
    def upload(values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(torch_device)

    context_lens = [sum(pair) for pair in zip(step.cached_lens, step.query_lens, strict=True)]
    longest = max(context_lens)
    tables = [split_table(table, block_size // kernel_block_size) for table in step.block_tables]
    width = max(map(len, tables))
    kind: Literal["decode", "fresh", "chunked"]
    if step.is_decode:
        kind, mask = "decode", None
    elif not any(step.cached_lens):
        kind = "fresh"
        mask = fixed_masks.fresh if fixed_masks else tiled_mask(upload(range(longest)), longest)
    else:
        kind = "chunked"
        mask = fixed_masks.chunked if fixed_masks else tiled_mask(upload(step.positions()), longest)
    return Metadata(
        kind=kind,
        slots=upload(step.slots(block_size)),
        # No kernel reads past a sequence's context, so any block will do as filler.
        block_table=upload([table + table[-1:] * (width - len(table)) for table in tables]),
        context_lens=upload(context_lens),
        query_lens=torch.tensor(step.query_lens, dtype=torch.int32),
        mask=mask,
        is_mask_fixed=fixed_masks is not None,
        window_masks={
            window: tiled_mask(upload(step.positions()), longest, window)
            for window in windows
            if window < longest
        },
    )


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    metadata: Metadata,
    layer_cache: tuple[Tensor, Tensor],
    spec: AttentionSpec,
) -> Tensor:
    # The kernels ignore strides, and their order of arguments varies.
    query, key, value = (
        x.reshape(len(x), -1, spec.head_size).contiguous() for x in (query, key, value)
    )
    caches = {"key_cache": layer_cache[0], "value_cache": layer_cache[1]}
    torch_npu._npu_reshape_and_cache(key=key, value=value, slot_indices=metadata.slots, **caches)

    out = torch.empty_like(query)
    common = {
        "query": query,
        "num_heads": spec.num_heads,
        "num_kv_heads": spec.num_kv_heads,
        "scale_value": spec.scale,
        "out": out,
    }
    paged = {**caches, "block_table": metadata.block_table, "context_lens": metadata.context_lens}
    lengths, mask, is_fixed = metadata.query_lens, metadata.mask, metadata.is_mask_fixed
    if spec.sliding_window and spec.sliding_window in metadata.window_masks:
        # Only this kernel takes a mask with a row for each query.
        mask = metadata.window_masks[spec.sliding_window]
        torch_npu._npu_paged_attention_splitfuse(**common, **paged, mask=mask, seq_len=lengths)
    elif metadata.kind == "decode":
        torch_npu._npu_paged_attention(**common, **paged)
    elif metadata.kind == "fresh":
        flash = torch_npu._npu_flash_attention_v3 if is_fixed else torch_npu._npu_flash_attention
        flash(**common, key=key, value=value, mask=mask, seq_len=lengths)
    elif is_fixed:
        torch_npu._npu_paged_attention_splitfuse_v2(**common, **paged, mask=mask, seq_len=lengths)
    else:
        torch_npu._npu_paged_attention_splitfuse(**common, **paged, mask=mask, seq_len=lengths)
    return out.flatten(1)
