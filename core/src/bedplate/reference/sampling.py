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
    doubtful = torch.zeros_like(draw)
    if any(row.top_k or row.min_p or row.top_p < 1 for row in rows):
        weights, doubtful = _truncate(logits, weights, top_k, min_p, top_p)
    running = weights.cumsum(dim=1)
    total = running[:, -1:]
    # Tokens that the host may keep or drop otherwise move a boundary by no more than their weight.
    margin = _MARGIN * total + doubtful
    is_unsure = ((running - draw * total).abs() < margin).any(dim=1, keepdim=True)
    is_unsure |= draw * total < margin
    return torch.where(is_unsure, _UNSURE, (running <= draw * total).sum(dim=1, keepdim=True))[:, 0]


def _truncate(
    logits: Tensor, weights: Tensor, top_k: Tensor, min_p: Tensor, top_p: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the weights with zeros for the dropped tokens, and the weight that is in doubt."""
    falling, order = logits.sort(dim=1, descending=True, stable=True)
    ranks = torch.arange(logits.shape[1], device=logits.device)
    kept = weights.gather(1, order) * (ranks < top_k)
    is_near_min_p = ((kept - min_p).abs() < _MARGIN * min_p).any(dim=1, keepdim=True)
    kept = kept * (kept >= min_p)

    running = kept.cumsum(dim=1)
    total, has_top_p = running[:, -1:], top_p < 1
    earliest, last, latest = (
        (running < (top_p + shift) * total).sum(dim=1, keepdim=True).clamp(max=len(ranks) - 1)
        for shift in (-_MARGIN, 0, _MARGIN)
    )
    lightest, heaviest = kept.gather(1, latest), kept.gather(1, earliest)
    is_near_cut = (kept >= lightest * (1 - _MARGIN)) & (kept <= heaviest * (1 + _MARGIN))
    # The host ranks by weights in float32, to which different logits may round.
    is_mixed = (is_near_cut & (falling != falling.gather(1, last))).any(dim=1, keepdim=True)
    is_in_doubt = has_top_p & (is_mixed | (earliest != latest))
    doubtful = (kept * is_near_cut).sum(dim=1, keepdim=True) * is_in_doubt
    kept = kept * ((ranks <= last) | ~has_top_p)
    in_order = torch.zeros_like(kept).scatter(1, order, kept)
    return in_order, torch.where(is_near_min_p, torch.inf, doubtful)
