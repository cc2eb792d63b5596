"""Recurrent layers, many tokens at a time, in shapes that a graph can capture.

Gated delta and Mamba-2 both decay a head's state matrix and add `outer(key, write)` to it. Within a
chunk that is a kind of attention, so the state is only computed at the end of each chunk.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bedplate.plugin import Batch, GatedDeltaSpec, Mamba2Spec, RecurrentSpec, SequenceRun

_CHUNK = 64


class _Tokens(NamedTuple):
    """A scan's float32 inputs, each `[tokens, heads, features]`. The last two have one feature."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    gain: Tensor


def each_run(batch: Batch, *tensors: Tensor) -> Iterator[tuple[SequenceRun, list[Tensor]]]:
    """Yield each of `batch.runs` with its rows of the tensors, as `[sequences, length, ...]`."""
    if not batch.runs:
        raise ValueError("this op needs Batch.runs, which Ops.prepare or the runner left empty")
    start = 0
    for run in batch.runs:
        end = start + len(run.query_lens) * run.length
        yield run, [torch.unflatten(x[start:end], 0, (-1, run.length)) for x in tensors]
        start = end


def padding_of(run: SequenceRun) -> Tensor:
    """Return `[sequences, length]`, true where a row is padding."""
    return torch.arange(run.length, device=run.query_lens.device) >= run.query_lens[:, None]


def convolve(x: Tensor, taps: Tensor, batch: Batch, histories: Tensor) -> Tensor:
    """Return the causal convolution in float32, and update each sequence's history of inputs."""
    outputs, kept = [], histories.shape[1]
    for run, (inputs, positions) in each_run(batch, x.float(), batch.positions):
        window = torch.cat([_read_state(histories, run, positions), inputs], dim=1)
        sums = taps[-1]
        for age in range(kept + 1):
            sums = sums + window[:, age : age + run.length] * taps[age]
        outputs.append(sums.flatten(0, 1))
        latest = run.query_lens[:, None] + torch.arange(kept, device=x.device)
        history = window.gather(1, latest[:, :, None].expand(-1, -1, window.shape[2]))
        histories.index_copy_(0, run.state_slots, history.to(histories.dtype))
    return torch.cat(outputs)


def normalise(x: Tensor, spec: GatedDeltaSpec) -> Tensor:
    """Return queries or keys of unit length, in float32."""
    groups = torch.unflatten(x.float(), 1, (-1, spec.key_size))
    return (groups * torch.rsqrt(groups.square().sum(dim=-1, keepdim=True) + 1e-6)).flatten(1)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    interval: Tensor,
    strength: Tensor,
    rates: Tensor,
    batch: Batch,
    states: Tensor,
    spec: GatedDeltaSpec,
) -> Tensor:
    tokens = _Tokens(
        query=_by_head(query, spec) * spec.key_size**-0.5,
        key=_by_head(key, spec),
        value=torch.unflatten(value.float(), 1, (spec.num_heads, -1)),
        log_decay=(-rates[0].exp() * functional.softplus(interval.float() + rates[1]))[:, :, None],
        gain=strength.float().sigmoid()[:, :, None],
    )
    return _scan(tokens, batch, states, is_delta=True).flatten(1).to(value.dtype)


def selective_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    interval: Tensor,
    rates: Tensor,
    batch: Batch,
    states: Tensor,
    spec: Mamba2Spec,
) -> Tensor:
    steps = functional.softplus(interval.float() + rates[1])
    tokens = _Tokens(
        query=_by_head(query, spec),
        key=_by_head(key, spec),
        value=torch.unflatten(value.float(), 1, (spec.num_heads, -1)),
        log_decay=(-rates[0].exp() * steps)[:, :, None],
        gain=steps[:, :, None],
    )
    outputs = _scan(tokens, batch, states, is_delta=False) + rates[2, :, None] * tokens.value
    return outputs.flatten(1).to(value.dtype)


def _by_head(x: Tensor, spec: RecurrentSpec) -> Tensor:
    groups = torch.unflatten(x.float(), 1, (spec.num_groups, 1, spec.key_size))
    return groups.expand(-1, -1, spec.num_heads // spec.num_groups, -1).flatten(1, 2)


def _read_state(stored: Tensor, run: SequenceRun, positions: Tensor) -> Tensor:
    is_fresh = (positions[:, 0] == 0).view(-1, *[1] * (stored.ndim - 1))
    return stored.index_select(0, run.state_slots).float().masked_fill(is_fresh, 0)


def _scan(tokens: _Tokens, batch: Batch, states: Tensor, *, is_delta: bool) -> Tensor:
    outputs = []
    for run, (positions, *parts) in each_run(batch, batch.positions, *tokens):
        state = _read_state(states, run, positions)
        # A row of zeros neither decays the state nor writes to it.
        padding = padding_of(run)[:, :, None, None]
        parts = [x.masked_fill(padding, 0).transpose(1, 2) for x in parts]
        results = []
        for start in range(0, run.length, _CHUNK):
            chunk = _Tokens(*[x[:, :, start : start + _CHUNK] for x in parts])
            result, state = _advance(chunk, state, is_delta)
            results.append(result)
        outputs.append(torch.cat(results, dim=2).transpose(1, 2).flatten(0, 1))
        states.index_copy_(0, run.state_slots, state.to(states.dtype))
    return torch.cat(outputs)


def _advance(chunk: _Tokens, state: Tensor, is_delta: bool) -> tuple[Tensor, Tensor]:
    """Return a chunk's outputs and next state. Inputs are `[sequences, heads, tokens, size]`."""
    query, key, value, log_decay, gain = chunk
    order = torch.arange(key.shape[2], device=key.device)
    since_start = log_decay.cumsum(dim=2)
    # How much remains, at each token, of each earlier write and of the state before the chunk.
    left = (since_start - since_start.mT).masked_fill(order[:, None] < order, -torch.inf).exp()
    of_state = since_start.exp()
    if is_delta:
        # The delta rule subtracts what the key already recalls, earlier writes included.
        recall = gain * left * (key @ key.mT)
        writes = _invert_unit_lower(recall, order) @ (gain * (value - of_state * (key @ state)))
    else:
        writes = gain * value
    result = of_state * (query @ state) + (left * (query @ key.mT)) @ writes
    return result, of_state[:, :, -1:] * state + (key.mT * left[:, :, -1:]) @ writes


def _invert_unit_lower(matrix: Tensor, order: Tensor) -> Tensor:
    """Return the inverse of `I + L`, where `L` is the part of `matrix` below its diagonal.

    Blocks on the diagonal are joined in pairs, which needs only products and is stable.
    """
    rows, columns = order[:, None], order[None]
    inverse = (rows == columns).float()
    size = 1
    while size < len(order):
        row_block, column_block = rows // size, columns // size
        joins = (row_block == column_block + 1) & (row_block % 2 == 1)
        inverse = inverse - inverse @ matrix.masked_fill(~joins, 0) @ inverse
        size *= 2
    return inverse
