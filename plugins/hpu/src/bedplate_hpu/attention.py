"""Attention in static shapes: FusedSDPA for a prompt, flat paged attention for decodes.

Blocks are reused uncleared, and a weight of zero does not remove a NaN, so both clear what they
mask.
"""

from __future__ import annotations

import torch
from habana_frameworks.torch.hpex.kernels import FusedSDPA
from torch import Tensor

from bedplate.plugin import AttentionSpec, EncoderAttentionSpec
from bedplate_hpu.cache import LayerCache
from bedplate_hpu.padding import DecodeMetadata, PromptMetadata

_LOWEST_SCORE = -1e30


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    metadata: PromptMetadata | DecodeMetadata,
    cache: LayerCache,
    spec: AttentionSpec,
) -> Tensor:
    tokens = query.shape[0]
    query, key, value = (x.reshape(tokens, -1, spec.head_size) for x in (query, key, value))
    cache.keys.write(metadata.slots, key)
    if cache.values is not None:
        cache.values.write(metadata.slots, value)
    if isinstance(metadata, DecodeMetadata):
        return _attend_decodes(query, metadata, cache, spec)
    return _attend_prompt(query, key, value, metadata, cache, spec)


def attend_patches(
    query: Tensor, key: Tensor, value: Tensor, is_real: Tensor | None, spec: EncoderAttentionSpec
) -> Tensor:
    heads = (x.view(1, len(x), spec.num_heads, -1).transpose(1, 2) for x in (query, key, value))
    mask = None if is_real is None else is_real.view(1, 1, 1, -1)
    output: Tensor = FusedSDPA.apply(*heads, mask, 0.0, False, spec.scale, "None", True)
    return output[0].transpose(0, 1).flatten(1)


def _attend_prompt(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    metadata: PromptMetadata,
    cache: LayerCache,
    spec: AttentionSpec,
) -> Tensor:
    tokens, window = query.shape[0], spec.sliding_window
    mask, last = None, metadata.last_visible
    # The kernel's own causal mask starts at the top left, which is right only without a context.
    if metadata.context is not None or last is not None or (window is not None and window < tokens):
        offsets = torch.arange(tokens, device=query.device)
        ages = offsets[:, None] - offsets
        mask = ages >= 0 if last is None else offsets <= last[:, None]
        if metadata.context is not None:
            keys, values = (x.flatten(0, 1) for x in _read(cache, metadata.context))
            back = metadata.cached_len - torch.arange(keys.shape[0], device=query.device)
            unwritten = (back <= 0)[:, None, None]
            key = torch.cat([keys.masked_fill(unwritten, 0), key])
            value = torch.cat([values.masked_fill(unwritten, 0), value])
            mask = torch.cat([(back > 0).expand(tokens, -1), mask], dim=1)
            if window is not None:
                ages = torch.cat([offsets[:, None] + back, ages], dim=1)
        if window is not None:
            mask = mask & (ages < window)
        mask = mask[None, None]
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    # Dropout, is_causal, scale, the exact softmax, and recomputing, which saves the scores' memory.
    output: Tensor = FusedSDPA.apply(
        query, key, value, mask, 0.0, mask is None, spec.scale, "None", True
    )
    return output[0].transpose(0, 1).reshape(tokens, -1)


def _attend_decodes(
    query: Tensor, metadata: DecodeMetadata, cache: LayerCache, spec: AttentionSpec
) -> Tensor:
    """Each block is attended by itself, and the results are merged by owner.

    Tensors are `[blocks, KV heads, query heads of each, ...]`.
    """
    batch, count, owners = query.shape[0], metadata.owners.shape[0], metadata.owners
    keys, values = _read(cache, count if metadata.blocks is None else metadata.blocks)
    back = metadata.usage[:, None] - torch.arange(keys.shape[1], device=query.device)
    hidden = back <= 0
    if spec.sliding_window is not None:
        hidden = hidden | (back > spec.sliding_window)

    # Gaudi multiplies by a one-hot matrix more quickly than it gathers or scatters.
    owned_by = (owners[:, None] == torch.arange(batch, device=query.device)).to(query.dtype)
    queries = (owned_by @ query.flatten(1)).view(count, spec.num_kv_heads, -1, spec.head_size)
    # In bfloat16, a score of 30 would be off by 0.1, and its weight by a tenth.
    scores = queries.float() @ keys.permute(0, 2, 3, 1).float() * spec.scale
    scores = scores.masked_fill(hidden[:, None, None], -torch.inf)
    peaks = scores.amax(dim=-1, keepdim=True).clamp(min=_LOWEST_SCORE)
    weights = (scores - peaks).exp()
    values = values.masked_fill(hidden[:, :, None, None], 0)
    outputs = weights.to(query.dtype) @ values.transpose(1, 2)

    peaks, sums = peaks.flatten(1), weights.sum(dim=-1).flatten(1)
    highest = peaks.new_full((batch + 1, spec.num_heads), _LOWEST_SCORE)
    highest = highest.scatter_reduce(0, owners[:, None].expand_as(peaks), peaks, "amax")
    shares = (peaks - highest.index_select(0, owners)).exp()
    totals = owned_by.float() @ (owned_by.float().T @ (sums * shares))
    # An owner's total is at least 1, its highest score's term. Padding's is 0.
    shares = shares / totals.clamp(min=1)
    outputs = outputs.view(count, spec.num_heads, -1) * shares[:, :, None]
    return owned_by.T @ outputs.flatten(1).to(query.dtype)


def _read(cache: LayerCache, blocks: Tensor | int) -> tuple[Tensor, Tensor]:
    keys = cache.keys.read(blocks)
    return keys, keys if cache.values is None else cache.values.read(blocks)
