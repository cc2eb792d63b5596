"""Makes a pass's `Shared`: its masks and rotary rows."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from bedplate.plugin import Weight
from bedplate_hpu.padding import DecodeMetadata, PromptMetadata, Shared


def make_shared(
    metadata: PromptMetadata | DecodeMetadata,
    block_size: int,
    windows: Iterable[int | None],
    rotations: dict[str, tuple[Tensor, Tensor]],
) -> Shared:
    if isinstance(metadata, PromptMetadata):
        return Shared({x: _prompt_mask(metadata, block_size, x) for x in windows}, None, rotations)
    device = metadata.slots.device
    back = metadata.usage[:, None] - torch.arange(block_size, device=device)
    masks: dict[int | None, Tensor | None] = {
        x: back <= 0 if x is None else (back <= 0) | (back > x) for x in windows
    }
    owned_by = metadata.owners[:, None] == torch.arange(metadata.slots.shape[0], device=device)
    return Shared(masks, owned_by.bfloat16(), rotations)


def look_up_rotation(table: Weight, rows: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = torch.index_select(table.data, 0, rows)[:, None].chunk(2, dim=-1)
    return torch.cat([cos, cos], dim=-1), torch.cat([sin, sin], dim=-1)


def _prompt_mask(metadata: PromptMetadata, block_size: int, window: int | None) -> Tensor | None:
    tokens, last, device = metadata.slots.shape[0], metadata.last_visible, metadata.slots.device
    # The kernel's own causal mask starts at the top left, which is right only without a context.
    if metadata.context is None and last is None and (window is None or window >= tokens):
        return None
    offsets = torch.arange(tokens, device=device)
    ages = offsets[:, None] - offsets
    mask = ages >= 0 if last is None else offsets <= last[:, None]
    if metadata.context is not None:
        slots = torch.arange(metadata.context.shape[0] * block_size, device=device)
        back = metadata.cached_len - slots
        mask = torch.cat([(back > 0).expand(tokens, -1), mask], dim=1)
        if window is not None:
            ages = torch.cat([offsets[:, None] + back, ages], dim=1)
    return mask if window is None else mask & (ages < window)
