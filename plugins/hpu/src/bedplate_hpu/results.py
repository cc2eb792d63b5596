"""Gathers a step's tokens and logits from its passes, sending the host only what it needs."""

from __future__ import annotations

import torch
from torch import Tensor

from bedplate.plugin import Sampled, Step
from bedplate_hpu.buckets import DecodeBucket
from bedplate_hpu.compiler import Eager
from bedplate_hpu.passes import Pass
from bedplate_hpu.sampling import UNSURE, choose, fetch_row

_MOST_FETCHED = 0.25
"""Beyond this share of a pass's rows, one copy of them all replaces a launch for each."""


class Results:
    def __init__(self, step: Step, width: int, compiler: Eager) -> None:
        self._sampling, self._compiler = step.sampling, compiler
        self._tokens: list[int | None] = [None] * len(step.rows)
        self._logits = torch.empty(len(step.rows), width)

    def collect(self, each: Pass, logits: Tensor) -> None:
        """A prompt's rows come first in its pass, and each decode has the row of its index."""
        places = {
            index + offset: chunk.first_result + offset
            for index, chunk in enumerate(each.chunks)
            for offset in range(len(chunk.rows))
        }
        # Only scoring has a prompt's pass of several rows, and no sampler is compiled for those.
        if self._sampling and (isinstance(each.bucket, DecodeBucket) or len(logits) == 1):
            places = self._sample(logits, places)
            if len(places) <= _MOST_FETCHED * len(logits):
                for row, place in places.items():
                    self._logits[place] = fetch_row(logits, row, self._compiler)
                return
        self._logits[list(places.values())] = logits.cpu()[list(places)].float()

    def finish(self) -> Sampled:
        left = [place for place, token in enumerate(self._tokens) if token is None]
        is_all = len(left) == len(self._tokens)
        return Sampled(tokens=self._tokens, logits=self._logits if is_all else self._logits[left])

    def _sample(self, logits: Tensor, places: dict[int, int]) -> dict[int, int]:
        """Return the places that are left without a token."""
        rows = [self._sampling[places[x]] if x in places else None for x in range(len(logits))]
        if any(rows):
            for row, token in enumerate(choose(logits, rows, self._compiler).tolist()):
                if rows[row] and token != UNSURE:
                    self._tokens[places[row]] = token
        return {row: place for row, place in places.items() if self._tokens[place] is None}
