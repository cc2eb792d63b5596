"""Paged attention, by gathering blocks. Branches only on shapes, so a graph can capture it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bedplate.plugin import (
    AttentionSpec,
    Batch,
    Cache,
    EncoderAttentionSpec,
    LatentAttentionSpec,
    Step,
)
from bedplate.reference.recurrence import each_run, padding_of

# These bound the working memory, whatever the step holds.
_MOST_GATHERED_TOKENS = 32768
_MOST_QUERIES = 256


class Group(NamedTuple):
    """Neighbouring sequences with equally many new tokens, which are attended together."""

    query_len: int
    block_tables: Tensor
    """`[sequences, blocks]`, padded with the scratch block."""


class Metadata(NamedTuple):
    """The reference's `Batch.attention`: each token's cache slot, and the groups to attend in."""

    slots: Tensor
    groups: tuple[Group, ...]
    last_visible: Tensor | None = None


class _Scoring(NamedTuple):
    scale: float
    soft_cap: float | None = None
    sinks: Tensor | None = None
    bias: Tensor | None = None
    """`[heads, queries, keys]`."""


def build_metadata(
    step: Step, cache: Cache, torch_device: str, *, sees_ahead: bool = False
) -> Metadata:
    runs: list[tuple[int, list[list[int]]]] = []
    width = 0
    for query_len, table in zip(step.query_lens, step.block_tables, strict=True):
        width = max(width, len(table))
        joins = (
            runs
            and runs[-1][0] == query_len
            and (len(runs[-1][1]) + 1) * width * cache.block_size <= _MOST_GATHERED_TOKENS
        )
        if not joins:
            runs.append((query_len, []))
            width = len(table)
        runs[-1][1].append(list(table))

    def padded(tables: list[list[int]]) -> Tensor:
        longest = max(map(len, tables))
        rows = [table + [cache.scratch_block] * (longest - len(table)) for table in tables]
        return torch.tensor(rows).to(torch_device)

    last = torch.tensor(step.last_visible or step.positions()) if sees_ahead else None
    return Metadata(
        slots=torch.tensor(step.slots(cache.block_size)).to(torch_device),
        groups=tuple(Group(query_len, padded(tables)) for query_len, tables in runs),
        last_visible=None if last is None else last.to(torch_device),
    )


def paged_attention(
    query: Tensor,
    new: tuple[Tensor, Tensor] | None,
    batch: Batch,
    layer_cache: tuple[Tensor, Tensor],
    spec: AttentionSpec,
    sinks: Tensor | None = None,
) -> Tensor:
    """Cache the `new` keys and values, if there are any, and attend."""
    if new is not None:
        _store(layer_cache, new, batch)

    def gather(tables: Tensor) -> list[Tensor]:
        return [stored[tables].flatten(1, 2).float() for stored in layer_cache]

    queries = query.reshape(len(query), spec.num_kv_heads, -1, spec.head_size)
    scoring = _Scoring(spec.scale, spec.soft_cap, sinks)
    return _attend_causally(queries, batch, gather, scoring, spec.sliding_window)


def latent_attention(
    query: Tensor,
    rope_query: Tensor,
    latent: Tensor,
    rope_key: Tensor,
    batch: Batch,
    layer_cache: tuple[Tensor, Tensor],
    spec: LatentAttentionSpec,
) -> Tensor:
    _store(layer_cache, (rope_key, latent), batch)

    def gather(tables: Tensor) -> list[Tensor]:
        rope_keys, latents = (stored[tables].flatten(1, 2).float() for stored in layer_cache)
        return [torch.cat([rope_keys, latents], dim=-1), latents]

    parts = [x.reshape(len(x), 1, spec.num_heads, -1) for x in (rope_query, query)]
    return _attend_causally(torch.cat(parts, dim=-1), batch, gather, _Scoring(spec.scale), None)


def encoder_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    batch: Batch,
    spec: EncoderAttentionSpec,
    bias: Tensor | None = None,
) -> Tensor:
    outputs = []
    for run, (queries, keys, values) in each_run(batch, query, key, value):
        shape = (-1, run.length, spec.num_heads, spec.head_size)
        keys, values = keys.float().reshape(shape), values.float().reshape(shape)
        padding, positions = padding_of(run)[:, None], torch.arange(run.length, device=keys.device)
        parts = []
        for start in range(0, run.length, _MOST_QUERIES):
            own, hidden, scoring = (
                slice(start, start + _MOST_QUERIES),
                padding,
                _Scoring(spec.scale),
            )
            if spec.radius is not None:
                # A row of padding must still see something, or it would be NaN.
                is_far = (positions - positions[own, None]).abs() > spec.radius
                hidden = padding | (is_far & ~padding.mT[:, own])
            if bias is not None:
                reach, distances = bias.shape[1] // 2, positions - positions[own, None]
                scoring = _Scoring(spec.scale, bias=bias[:, reach + distances.clamp(-reach, reach)])
            part = queries.reshape(shape)[:, own, :, None].float()
            parts.append(_attend(part, keys, values, hidden, scoring))
        outputs.append(torch.cat(parts, dim=1).flatten(0, 1).flatten(1))
    return torch.cat(outputs).to(query.dtype)


def _store(layer_cache: Sequence[Tensor], tensors: Sequence[Tensor], batch: Batch) -> None:
    for stored, new in zip(layer_cache, tensors, strict=True):
        heads = new.reshape(-1, *stored.shape[2:]).to(stored.dtype)
        stored.flatten(0, 1).index_copy_(0, batch.attention.slots, heads)


def _attend_causally(
    queries: Tensor,
    batch: Batch,
    gather: Callable[[Tensor], Sequence[Tensor]],
    scoring: _Scoring,
    window: int | None,
) -> Tensor:
    """Attend group by group. `gather` returns the keys and values for some block tables."""
    outputs = []
    start, last = 0, batch.attention.last_visible
    for query_len, tables in batch.attention.groups:
        tokens = slice(start, start + len(tables) * query_len)
        start = tokens.stop
        keys, values = gather(tables)
        own, positions, lasts = (
            torch.split(torch.unflatten(x[tokens], 0, (-1, query_len)), _MOST_QUERIES, dim=1)
            for x in (queries, batch.positions, batch.positions if last is None else last)
        )
        parts = []
        for part, part_positions, part_lasts in zip(own, positions, lasts, strict=True):
            of_keys = torch.arange(keys.shape[1], device=keys.device)
            hidden = of_keys > part_lasts[:, :, None]
            if window is not None:
                hidden = hidden | (part_positions[:, :, None] - of_keys >= window)
            parts.append(_attend(part.float(), keys, values, hidden, scoring))
        outputs.append(torch.cat(parts, dim=1).flatten(0, 1).flatten(1))
    return torch.cat(outputs).to(queries.dtype)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scoring: _Scoring
) -> Tensor:
    """Axes: s sequences, q queries, k keys, g KV heads, h query heads of each, d features."""
    scores = torch.einsum("sqghd,skgd->sghqk", queries, keys) * scoring.scale
    if scoring.bias is not None:
        scores = scores + scoring.bias[:, None]
    if scoring.soft_cap is not None:
        scores = (scores / scoring.soft_cap).tanh() * scoring.soft_cap
    scores = scores.masked_fill(hidden[:, None, None], -torch.inf)
    weights = scores.softmax(dim=-1)
    if scoring.sinks is not None:
        sinks = scoring.sinks.view(*scores.shape[1:3], 1, 1)
        weights = weights * (scores.logsumexp(dim=-1, keepdim=True) - sinks).sigmoid()
    # Unwritten rows may hold NaN, which a weight of zero would not remove.
    values = values.masked_fill(hidden.all(dim=1)[:, :, None, None], 0)
    return torch.einsum("sghqk,skgd->sqghd", weights, values)
