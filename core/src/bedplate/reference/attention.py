"""Paged attention by gathering blocks. It branches only on shapes, so a graph can capture it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from bedplate.plugin import AttentionSpec, Cache, Step

# These bound the working memory, whatever the step holds.
_MOST_GATHERED_TOKENS = 32768
_MOST_QUERIES = 256


class Group(NamedTuple):
    """Neighbouring sequences with equally many new tokens, which are attended together."""

    query_len: int
    block_tables: Tensor
    """`[sequences, blocks]`, padded with the scratch block."""


class Metadata(NamedTuple):
    slots: Tensor
    groups: tuple[Group, ...]


def build_metadata(step: Step, cache: Cache, torch_device: str) -> Metadata:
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

    return Metadata(
        slots=torch.tensor(step.slots(cache.block_size)).to(torch_device),
        groups=tuple(Group(query_len, padded(tables)) for query_len, tables in runs),
    )


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    metadata: Metadata,
    layer_cache: tuple[Tensor, Tensor],
    spec: AttentionSpec,
) -> Tensor:
    for stored, new in zip(layer_cache, (key, value), strict=True):
        heads = new.reshape(-1, spec.num_kv_heads, spec.head_size).to(stored.dtype)
        stored.flatten(0, 1).index_copy_(0, metadata.slots, heads)

    outputs = []
    start = 0
    for query_len, tables in metadata.groups:
        count = len(tables)
        tokens = slice(start, start + count * query_len)
        start = tokens.stop
        keys, values = (stored[tables].flatten(1, 2).float() for stored in layer_cache)
        queries = query[tokens].reshape(count, query_len, spec.num_kv_heads, -1, spec.head_size)
        query_positions = positions[tokens].reshape(count, query_len)
        parts = [
            _attend(part.float(), part_positions, keys, values, spec)
            for part, part_positions in zip(
                torch.split(queries, _MOST_QUERIES, dim=1),
                torch.split(query_positions, _MOST_QUERIES, dim=1),
                strict=True,
            )
        ]
        outputs.append(torch.cat(parts, dim=1).reshape(count * query_len, -1))
    return torch.cat(outputs).to(query.dtype)


def _attend(
    queries: Tensor, positions: Tensor, keys: Tensor, values: Tensor, spec: AttentionSpec
) -> Tensor:
    """Axes: s sequences, q queries, k keys, g KV heads, h query heads of each, d features."""
    age = positions[:, :, None] - torch.arange(keys.shape[1], device=keys.device)
    hidden = age < 0
    if spec.sliding_window is not None:
        hidden = hidden | (age >= spec.sliding_window)
    scores = torch.einsum("sqghd,skgd->sghqk", queries, keys) * spec.scale
    weights = scores.masked_fill(hidden[:, None, None], -torch.inf).softmax(dim=-1)
    # Unwritten rows may hold NaN, which a weight of zero would not remove.
    values = values.masked_fill(hidden.all(dim=1)[:, :, None, None], 0)
    return torch.einsum("sghqk,skgd->sqghd", weights, values)
