"""Attention in static shapes: FusedSDPA for a prompt, flat paged attention for decodes."""

from __future__ import annotations

import torch
from habana_frameworks.torch.hpex.kernels import FusedSDPA
from torch import Tensor

from bedplate.plugin import AttentionSpec, EncoderAttentionSpec
from bedplate_hpu.cache import LayerCache
from bedplate_hpu.masks import make_shared
from bedplate_hpu.padding import DecodeMetadata, PromptMetadata, Shared

_LOWEST_SCORE = -1e30
MASK_LIMIT_BYTES = 2**31
"""FusedSDPA gives NaN, and no error, once a mask in bfloat16 is this large."""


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
    window = spec.sliding_window
    shared = metadata.shared or make_shared(metadata, cache.keys.block_size, [window], {})
    if isinstance(metadata, DecodeMetadata):
        return _attend_decodes(query, metadata, shared, cache, spec)
    if metadata.context is not None:
        keys, values = (x.flatten(0, 1) for x in _read(cache, metadata.context))
        key, value = torch.cat([keys, key]), torch.cat([values, value])
    return _attend_whole(query, key, value, shared.masks[window], spec.scale, is_causal=True)


def attend_patches(
    query: Tensor, key: Tensor, value: Tensor, is_real: Tensor | None, spec: EncoderAttentionSpec
) -> Tensor:
    query, key, value = (x.view(len(x), spec.num_heads, -1) for x in (query, key, value))
    mask = None if is_real is None else is_real.view(1, -1)
    return _attend_whole(query, key, value, mask, spec.scale, is_causal=False)


def _attend_whole(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, *, is_causal: bool
) -> Tensor:
    """A `mask`, of `[queries or 1, keys]`, takes the place of `is_causal`."""
    tokens, row_bytes = query.shape[0], key.shape[0] * torch.bfloat16.itemsize
    if mask is not None and tokens * row_bytes >= MASK_LIMIT_BYTES:
        most = (MASK_LIMIT_BYTES - 1) // int(row_bytes)
        parts = zip(
            torch.split(query, most), torch.split(mask.expand(tokens, -1), most), strict=True
        )
        return torch.cat(
            [_attend_whole(x, key, value, m, scale, is_causal=False) for x, m in parts]
        )
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    mask, is_causal = (None, is_causal) if mask is None else (mask[None, None], False)
    # Dropout, is_causal, scale, the exact softmax, and recomputing, which saves the scores' memory.
    output: Tensor = FusedSDPA.apply(query, key, value, mask, 0.0, is_causal, scale, "None", True)
    return output[0].transpose(0, 1).reshape(tokens, -1)


def _attend_decodes(
    query: Tensor, metadata: DecodeMetadata, shared: Shared, cache: LayerCache, spec: AttentionSpec
) -> Tensor:
    """Each block is attended by itself, and the results are merged by owner.

    Tensors are `[blocks, KV heads, query heads of each, ...]`.
    """
    batch, count, owners = query.shape[0], metadata.owners.shape[0], metadata.owners
    keys, values = _read(cache, count if metadata.blocks is None else metadata.blocks)
    hidden, owned_by = shared.masks[spec.sliding_window], shared.owned_by
    assert hidden is not None
    assert owned_by is not None

    # Gaudi multiplies by a one-hot matrix more quickly than it gathers or scatters.
    queries = (owned_by @ query.flatten(1)).view(count, spec.num_kv_heads, -1, spec.head_size)
    # In bfloat16, a score of 30 would be off by 0.1, and its weight by a tenth.
    scores = queries.new_empty(*queries.shape[:3], keys.shape[1], dtype=torch.float32)
    torch.matmul(queries, keys.permute(0, 2, 3, 1), out=scores)
    scores = (scores * spec.scale).masked_fill(hidden[:, None, None], -torch.inf)
    peaks = scores.amax(dim=-1, keepdim=True).clamp(min=_LOWEST_SCORE)
    weights = (scores - peaks).exp()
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
