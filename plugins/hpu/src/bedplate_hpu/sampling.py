"""Sampling on the card, in float32 and in static shapes.

A token must be the one that the host would choose, so a row is left to the host wherever the
rounding of either could change it.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from bedplate.plugin import RowSampling
from bedplate_hpu.compiler import Eager

UNSURE = -1
_MARGIN = 5e-5
"""How far the card's running totals and the host's may be apart, as a share of the whole."""
_RUN = 256
_GREEDY = (1.0, 1.0, 0.0, 1.0, 0.5)


def choose(logits: Tensor, rows: Sequence[RowSampling | None], compiler: Eager) -> Tensor:
    """Return each row's token or `UNSURE`, on the host. A row without parameters is greedy."""
    compiler.mark([logits])
    if not any(row and row.temperature for row in rows):
        return compiler(_likeliest)(logits).cpu()
    size = logits.shape[1]
    parameters = [
        (x.temperature, min(x.top_k or size, size), x.min_p, x.top_p, x.draw)
        if x and x.temperature
        else _GREEDY
        for x in rows
    ]
    table = torch.tensor(parameters, dtype=torch.float32).to(logits.device)
    compiler.mark([table])
    return compiler(_draw)(logits, table).cpu()


def fetch_row(logits: Tensor, row: int, compiler: Eager) -> Tensor:
    """A slice would be a graph for each row."""
    compiler.mark([logits])
    return compiler(_select)(logits, torch.tensor([row]).to(logits.device)).cpu()[0]


def _select(logits: Tensor, rows: Tensor) -> Tensor:
    return logits.index_select(0, rows)


def _likeliest(logits: Tensor) -> Tensor:
    """`argmax` does not promise the first among equals."""
    ids = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    highest = logits.amax(dim=1, keepdim=True)
    first = torch.where(logits == highest, ids, logits.shape[1]).amin(dim=1)
    return torch.where(_is_sound(logits, highest)[:, 0], first, UNSURE)


def _draw(logits: Tensor, table: Tensor) -> Tensor:
    temperature, top_k, min_p, top_p, draw = table.chunk(5, dim=1)
    logits = logits.float()
    highest = logits.amax(dim=1, keepdim=True)
    falling = logits.sort(dim=1, descending=True).values
    weights, ranked = (((x - highest) / temperature).exp() for x in (logits, falling))
    ranks = torch.arange(logits.shape[1], device=logits.device)
    fewest, most = (
        _count_kept(ranked * (ranks < top_k), min_p * (1 + shift), top_p - shift, top_p < 1)
        for shift in (_MARGIN, -_MARGIN)
    )
    cut, cut_weight = falling.gather(1, fewest - 1), ranked.gather(1, fewest - 1)
    # Among tokens that equal the last one kept, the lowest ids stay.
    room = fewest - (logits > cut).sum(dim=1, keepdim=True)
    is_kept = (logits > cut) | ((logits == cut) & ((logits == cut).cumsum(dim=1) <= room))
    running = _running_total(weights * is_kept)
    target = draw * running[:, -1:]

    # The host may keep a few more, and may rank those of nearly the cut's weight otherwise.
    doubt = (ranked * ((ranks >= fewest) & (ranks < most))).sum(dim=1, keepdim=True)
    is_near = (weights - cut_weight).abs() < _MARGIN * cut_weight
    is_mixed = (is_near & (logits != cut)).any(dim=1, keepdim=True)
    margin = _MARGIN * running[:, -1:] + doubt + is_mixed * (weights * is_near).sum(1, keepdim=True)
    is_sure = ((running - target).abs().amin(dim=1, keepdim=True) >= margin) & (target >= margin)
    tokens = (running <= target).sum(dim=1, keepdim=True)
    return torch.where(is_sure & _is_sound(logits, highest), tokens, UNSURE)[:, 0]


def _count_kept(ranked: Tensor, min_p: Tensor, top_p: Tensor, has_top_p: Tensor) -> Tensor:
    """Return how many of these falling weights stay, which is at least one."""
    ranked = ranked * (ranked >= min_p.clamp(max=1))
    running = _running_total(ranked)
    count = (ranked > 0).sum(dim=1, keepdim=True)
    in_nucleus = (running < top_p * running[:, -1:]).sum(dim=1, keepdim=True) + 1
    return torch.where(has_top_p, torch.minimum(count, in_nucleus), count).clamp(min=1)


def _running_total(weights: Tensor) -> Tensor:
    """In two levels, since one long sum in float32 would lose the light tokens."""
    size = weights.shape[1]
    within = functional.pad(weights, (0, -size % _RUN)).view(weights.shape[0], -1, _RUN).cumsum(2)
    before = functional.pad(within[:, :-1, -1].cumsum(dim=1), (1, 0))
    return (within + before[:, :, None]).flatten(1)[:, :size]


def _is_sound(logits: Tensor, highest: Tensor) -> Tensor:
    """The host reports logits that are not finite, to that request alone."""
    return highest.isfinite() & ~logits.isnan().any(dim=1, keepdim=True)
