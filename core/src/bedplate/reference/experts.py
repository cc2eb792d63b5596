"""Mixtures of experts in shapes that do not depend on the routing, so a graph can capture them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bedplate.plugin import ExpertsSpec

# This bounds the working memory when every expert is run on every token.
_MOST_VALUES = 1 << 25


class Stack(NamedTuple):
    """A linear layer for each expert."""

    matrices: Tensor
    biases: Tensor | None = None

    def apply(self, inputs: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
        outputs = inputs @ pick(self.matrices).transpose(1, 2)
        if self.biases is None:
            return outputs
        return outputs + pick(self.biases)[:, None].to(outputs.dtype)


def route(logits: Tensor, bias: Tensor | None, spec: ExpertsSpec) -> Tensor:
    if spec.limit is not None and bias is not None:
        logits, bias = logits + bias, None
    scores = logits.softmax(dim=-1) if spec.scoring == "softmax" else logits.sigmoid()
    ranks = scores if bias is None else scores + bias
    if spec.top_groups < spec.num_groups:
        groups = torch.unflatten(ranks, 1, (spec.num_groups, -1))
        merits = groups.topk(spec.group_top_k).values.sum(dim=-1)
        is_open = _mark_best(merits, spec.top_groups) > 0
        ranks = torch.where(is_open[:, :, None], groups, -torch.inf).flatten(1)
    shares = scores * _mark_best(ranks, spec.top_k)
    if spec.normalises:
        shares = shares / (shares.sum(dim=-1, keepdim=True) + 1e-20)
    return shares * spec.scale


def mix(
    x: Tensor,
    routing: Tensor,
    gate_up: Stack,
    down: Stack,
    combine: Callable[[Tensor, Tensor], Tensor],
    spec: ExpertsSpec,
) -> Tensor:
    """Return the experts' weighted sum. `combine` takes an expert's gate and its up."""

    def weighted(inputs: Tensor, shares: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `[experts, tokens, hidden]`, given `shares` of `[experts, tokens]`."""
        gate, up = gate_up.apply(inputs, pick).chunk(2, dim=-1)
        outputs = down.apply(combine(gate, up), pick)
        # An expert that was not chosen may have overflowed, and zero would not undo that.
        return (outputs * shares[:, :, None]).masked_fill(shares[:, :, None] == 0, 0)

    tokens, hidden = x.shape
    if tokens * spec.top_k < spec.num_experts:  # Copying the chosen reads less than using them all.
        shares, chosen = routing.topk(spec.top_k)
        inputs = x[:, None].expand(tokens, spec.top_k, hidden).reshape(-1, 1, hidden)
        pick = partial(torch.index_select, dim=0, index=chosen.flatten())
        outputs = weighted(inputs, shares.reshape(-1, 1), pick)
        return outputs.view(tokens, spec.top_k, hidden).sum(dim=1)

    at_once = max(1, _MOST_VALUES // (tokens * max(hidden, gate_up.matrices.shape[1])))
    total = torch.zeros_like(x, dtype=torch.float32)
    for start in range(0, spec.num_experts, at_once):
        length = min(at_once, spec.num_experts - start)
        pick = partial(torch.narrow, dim=0, start=start, length=length)
        total = total + weighted(x, pick(routing.T), pick).sum(dim=0)
    return total.to(x.dtype)


def clamped_gating(gate: Tensor, up: Tensor, spec: ExpertsSpec) -> Tensor:
    assert spec.limit is not None
    gate, up = gate.clamp(max=spec.limit), up.clamp(-spec.limit, spec.limit)
    return gate * (spec.gate_slope * gate).sigmoid() * (up + 1)


def _mark_best(values: Tensor, count: int) -> Tensor:
    """Return 1 at each row's highest values, and 0 elsewhere."""
    return torch.zeros_like(values).scatter(1, values.topk(count).indices, 1.0)
