"""What ATB's cache and attention kernels compute, on host views and in float32."""

from __future__ import annotations

from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from bedplate_ascend.simulator.chip import active_chip
from bedplate_ascend.simulator.formats import TILE
from bedplate_testing.simulation import define_kernel, require

FIXED_MASK_SIZE = 2048
_ROWS_AT_ONCE = 256


def _store(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, tiled: bool
) -> None:
    kept = slots >= 0
    _count(2 * (key.nbytes + value.nbytes))
    for new, cached in ((key, key_cache), (value, value_cache)):
        by_token = _by_token(cached, tiled)
        blocks, block_size = by_token.shape[:2]
        slot = slots[kept].long()
        require(bool((slot < blocks * block_size).all()), "A slot lies outside the cache.")
        by_token[slot // block_size, slot % block_size] = new[kept].reshape(-1, *by_token.shape[2:])


def _attend_to_prompts(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    is_fixed_mask: bool,
    lengths: list[int],
    scale: float,
    out: Tensor,
) -> None:
    if is_fixed_mask:
        require(
            torch.equal(mask, _fixed_prompt_mask()),
            "The fixed mask must be tiled, with -inf above the diagonal and 0 elsewhere.",
        )
    for length, end in zip(lengths, accumulate(lengths), strict=True):
        rows = slice(end - length, end)
        bias = _causal(length, length) if is_fixed_mask else _untile(mask, slice(length), length)
        out[rows] = _attend(query[rows], key[rows], value[rows], bias, scale)


def _attend_to_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    tiled: bool,
    block_table: Tensor,
    context_lens: Tensor,
    mask: Tensor | None,
    is_fixed_mask: bool,
    lengths: list[int],
    scale: float,
    out: Tensor,
) -> None:
    if mask is not None and is_fixed_mask:
        require(
            torch.equal(mask, _fixed_chunk_mask()),
            "The fixed mask must have -10000 above the diagonal and 0 elsewhere.",
        )
    sequences = zip(lengths, accumulate(lengths), context_lens.tolist(), block_table, strict=True)
    for length, end, context, table in sequences:
        require(context >= length, f"context_lens has {context} for {length} new tokens.")
        rows = slice(end - length, end)
        keys, values = (
            _gather(_by_token(cached, tiled), table, context).view(context, -1, query.shape[2])
            for cached in (key_cache, value_cache)
        )
        _count(keys.nbytes + values.nbytes + 2 * query[rows].nbytes)
        if mask is None or is_fixed_mask:
            slips = mask is not None and active_chip().options.leaky_mask
            bias = _causal(length, context, slip=-context % TILE if slips else 0)
        else:
            bias = _untile(mask, rows, context)
        out[rows] = _attend(query[rows], keys, values, bias, scale)


def _attend(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float) -> Tensor:
    """`query` is [queries, heads, size], `keys` [keys, KV heads, size], `bias` [queries, keys]."""
    groups = torch.unflatten(query.float(), 1, (keys.shape[1], -1))
    keys, values = keys.float(), values.float()
    parts = []
    for start in range(0, len(query), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        scores = torch.einsum("qghd,kgd->ghqk", groups[rows], keys) * scale + bias[rows]
        parts.append(torch.einsum("ghqk,kgd->qghd", scores.softmax(-1), values))
    return torch.cat(parts).flatten(1, 2)


def _count(size_bytes: int) -> None:
    active_chip().simulated.traffic.moved_bytes += size_bytes


def _by_token(cached: Tensor, tiled: bool) -> Tensor:
    """Return a view whose first two dimensions are the block and the row in it."""
    return cached.transpose(1, 2) if tiled else cached


def _gather(by_token: Tensor, table: Tensor, context: int) -> Tensor:
    blocks, block_size = by_token.shape[:2]
    require(context <= len(table) * block_size, f"block_table is too short for {context} tokens.")
    used = table[: -(-context // block_size)].long()
    require(bool(((used >= 0) & (used < blocks)).all()), "A block lies outside the cache.")
    return by_token[used].flatten(0, 1)[:context].contiguous()


def _untile(mask: Tensor, rows: slice, columns: int) -> Tensor:
    require(columns <= mask.shape[1] * TILE, f"The mask is too narrow for {columns} tokens.")
    return mask[0, : -(-columns // TILE), rows].transpose(0, 1).flatten(1)[:, :columns].float()


def _causal(queries: int, keys: int, fill: float = -torch.inf, slip: int = 0) -> Tensor:
    """The queries are the last of the keys."""
    return torch.full((queries, keys), fill, device="cpu").triu(keys - queries + 1 + slip)


@cache
def _fixed_prompt_mask() -> Tensor:
    plain = _causal(FIXED_MASK_SIZE, FIXED_MASK_SIZE).half()
    return torch.stack(torch.split(plain, TILE, dim=1))[None]


@cache
def _fixed_chunk_mask() -> Tensor:
    return _causal(FIXED_MASK_SIZE, FIXED_MASK_SIZE, fill=-10000.0).half()


store = define_kernel("npu", _store, writes=["key_cache", "value_cache"], counts_bytes=True)
attend_to_prompts = define_kernel("npu", _attend_to_prompts, writes=["out"])
attend_to_cache = define_kernel("npu", _attend_to_cache, writes=["out"], counts_bytes=True)
