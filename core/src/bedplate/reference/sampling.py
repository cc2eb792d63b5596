"""Sampling in plain torch, on the device that has the logits."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from bedplate.plugin import RowSampling, Sampled

# The host sums in float32, and its running totals may be this share of the whole from the truth.
_MARGIN = 1e-5
# Each row takes several vocabularies of float64 while it is sampled.
_ROWS_AT_ONCE = 16
_UNSURE = -1


def sample(logits: Tensor, rows: Sequence[RowSampling | None]) -> Sampled:
    """Return the host's token for each row where rounding cannot change it, else the logits."""
    greedy = [index for index, row in enumerate(rows) if row and not row.temperature]
    drawn = [(index, row) for index, row in enumerate(rows) if row and row.temperature]
    highest, best = logits.max(dim=1)
    chosen = torch.full_like(best, _UNSURE)
    chosen[greedy] = best[greedy]
    for start in range(0, len(drawn), _ROWS_AT_ONCE):
        indices, group = map(list, zip(*drawn[start : start + _ROWS_AT_ONCE], strict=True))
        chosen[indices] = _draw(logits[indices].float(), group)
    # The host reports a logit that is not finite, to that request alone.
    tokens = torch.where(highest.isfinite(), chosen, _UNSURE).tolist()
    left = [index for index, token in enumerate(tokens) if token == _UNSURE]
    return Sampled(tokens=[None if x == _UNSURE else x for x in tokens], logits=logits[left])


def _draw(logits: Tensor, rows: Sequence[RowSampling]) -> Tensor:
    size = logits.shape[1]
    table = [(x.temperature, x.top_k or size, x.min_p, x.top_p, x.draw) for x in rows]
    columns = torch.tensor(table, dtype=torch.float64).to(logits.device)
    temperature, top_k, min_p, top_p, draw = columns.chunk(5, dim=1)
    weights = ((logits - logits.amax(dim=1, keepdim=True)) / temperature.float()).double().exp()
    is_unsure = torch.zeros_like(draw, dtype=torch.bool)
    if any(row.top_k or row.min_p or row.top_p < 1 for row in rows):
        weights, is_unsure = _truncate(logits, weights, top_k, min_p, top_p)
    running = weights.cumsum(dim=1)
    total = running[:, -1:]
    is_unsure |= ((running - draw * total).abs() < _MARGIN * total).any(dim=1, keepdim=True)
    is_unsure |= draw < _MARGIN
    return torch.where(is_unsure, _UNSURE, (running <= draw * total).sum(dim=1, keepdim=True))[:, 0]


def _truncate(
    logits: Tensor, weights: Tensor, top_k: Tensor, min_p: Tensor, top_p: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the weights with zeros for the dropped tokens, and whether a cut is too close."""
    falling, order = logits.sort(dim=1, descending=True, stable=True)
    ranks = torch.arange(logits.shape[1], device=logits.device)
    kept = weights.gather(1, order) * (ranks < top_k)
    is_close = (kept - min_p).abs() < _MARGIN * min_p
    kept = kept * (kept >= min_p)

    running = kept.cumsum(dim=1)
    total, has_top_p = running[:, -1:], top_p < 1
    last = (running < top_p * total).sum(dim=1, keepdim=True).clamp(max=logits.shape[1] - 1)
    is_close |= has_top_p & ((running - top_p * total).abs() < _MARGIN * total)
    # The host ranks by weights in float32, to which different logits may round.
    least, is_other = kept.gather(1, last), falling != falling.gather(1, last)
    is_close |= has_top_p & is_other & ((kept - least).abs() < _MARGIN * least)
    kept = kept * ((ranks <= last) | ~has_top_p)
    return torch.zeros_like(kept).scatter(1, order, kept), is_close.any(dim=1, keepdim=True)
