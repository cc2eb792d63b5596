"""From a row of logits to a token. Nothing here sees another row or any shared random state."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from random import Random
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from bedplate.engine.outputs import Logprob
from bedplate.plugin import EngineError, LogitsProcessor, RequestError, SamplingParams

Floats: TypeAlias = NDArray[np.float32]
Indices: TypeAlias = NDArray[np.intp]

_GREEDY_BELOW = 1e-5
_LARGEST = float(np.finfo(np.float32).max)
_GROUP_SIZE = 256


class Sampler:
    """Chooses one sequence's tokens, with one uniform draw for each unless it is greedy."""

    def __init__(
        self,
        params: SamplingParams,
        *,
        prompt: Sequence[int],
        end_token_ids: Collection[int],
        processors: Sequence[LogitsProcessor],
        seed: int,
        index: int,
    ) -> None:
        self._params = params
        self._processors = processors
        self._random = Random(index << 64 | seed % 2**64)
        self._is_greedy = params.temperature < _GREEDY_BELOW or params.top_k == 1
        self._end_ids = np.fromiter(end_token_ids, np.intp)
        self._bias_ids = np.fromiter(params.logit_bias, np.intp)
        self._biases = np.fromiter(params.logit_bias.values(), np.float32)
        is_penalised = (
            params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        )
        self._penalties = _Penalties(params, prompt) if is_penalised else None
        self._edits_logits = bool(
            params.logit_bias or params.min_tokens or processors or is_penalised
        )

    def sample(self, logits: Floats, generated: Sequence[int]) -> int:
        """Return the token that follows `generated`. `logits` is left as it is."""
        best = _likeliest(logits)
        if self._edits_logits:
            logits = self._edit(logits.copy(), generated)
            best = int(logits.argmax())
            if logits[best] == -np.inf:
                raise RequestError(
                    f"Every token is forbidden after {len(generated)} were generated. Loosen "
                    "min_tokens, stop_token_ids or the request's logits processors."
                )
            if not math.isfinite(logits[best]):
                raise EngineError("A logits processor wrote NaN or +inf. It may write only -inf.")
        token = best if self._is_greedy else self._draw(logits, logits[best])
        if self._penalties:
            self._penalties.record(token)
        return token

    def _edit(self, logits: Floats, generated: Sequence[int]) -> Floats:
        logits[self._bias_ids] += self._biases
        if len(generated) < self._params.min_tokens:
            logits[self._end_ids] = -np.inf
        for processor in self._processors:
            processor(generated, logits)
        if self._penalties:
            self._penalties.apply(logits)
        return logits

    def _draw(self, logits: Floats, highest: np.float32) -> int:
        ids, weights = weigh(logits, highest, self._params)
        chosen = pick(weights, self._random.random())
        return chosen if ids is None else int(ids[chosen])


class _Penalties:
    """Each distinct token so far, and how often it was generated."""

    def __init__(self, params: SamplingParams, prompt: Iterable[int]) -> None:
        self._params = params
        seen = dict.fromkeys(prompt if params.repetition_penalty != 1 else ())
        self._places = {token: place for place, token in enumerate(seen)}
        self._ids: Indices = np.fromiter(seen, np.intp)
        self._counts: NDArray[np.float64] = np.zeros(len(seen))

    def record(self, token: int) -> None:
        place = self._places.setdefault(token, len(self._ids))
        if place == len(self._ids):
            self._ids = np.append(self._ids, token)
            self._counts = np.append(self._counts, 0)
        self._counts[place] += 1

    def apply(self, logits: Floats) -> None:
        params = self._params
        before = logits[self._ids].astype(np.float64)
        with np.errstate(over="ignore"):
            after = np.where(
                before > 0, before / params.repetition_penalty, before * params.repetition_penalty
            )
        after -= params.frequency_penalty * self._counts
        after -= params.presence_penalty * (self._counts > 0)
        # However large, a penalty neither forbids a token nor allows a forbidden one.
        logits[self._ids] = np.where(np.isfinite(before), after.clip(-_LARGEST, _LARGEST), before)


def weigh(
    logits: Floats, highest: np.float32, params: SamplingParams
) -> tuple[Indices | None, Floats]:
    """Return the tokens that truncation leaves (None for all), and their unnormalised chances."""
    ids = None
    if 0 < params.top_k < len(logits):
        ids = _largest(logits, params.top_k)
        logits = logits[ids]
    with np.errstate(over="ignore", under="ignore"):
        weights = logits - highest
        if params.temperature != 1:
            weights /= np.float32(min(params.temperature, _LARGEST))
        np.exp(weights, out=weights)
    if params.min_p:
        kept = np.flatnonzero(weights >= params.min_p)  # the likeliest weighs exactly 1
        ids, weights = kept if ids is None else ids[kept], weights[kept]
    if params.top_p < 1:
        kept = _nucleus(weights, params.top_p)
        ids, weights = kept if ids is None else ids[kept], weights[kept]
    return ids, weights


def pick(weights: Floats, uniform: float) -> int:
    """Return the index in whose share of the total weight `uniform`, from [0, 1), falls."""
    # A running sum over a whole vocabulary is slow, so find the group first.
    groups = np.add.reduceat(weights, np.arange(0, len(weights), _GROUP_SIZE))
    group, uniform = _locate(groups, uniform)
    start = group * _GROUP_SIZE
    return start + _locate(weights[start : start + _GROUP_SIZE], uniform)[0]


def score(logits: Floats, token: int, num_top: int) -> Logprob:
    """Return the log probabilities of `token` and of the `num_top` likeliest tokens."""
    highest = logits[_likeliest(logits)]
    with np.errstate(over="ignore", under="ignore"):
        normaliser = float(highest) + math.log(np.exp(logits - highest).sum())

    def logprob(token_id: int) -> float:
        return max(float(logits[token_id]) - normaliser, -_LARGEST)

    top = _largest(logits, min(num_top, len(logits))).tolist() if num_top else []
    top.sort(key=logprob, reverse=True)
    return Logprob(token_id=token, logprob=logprob(token), top={id_: logprob(id_) for id_ in top})


def _likeliest(logits: Floats) -> int:
    best = int(logits.argmax())  # NaN counts as the largest
    if not math.isfinite(logits[best]):
        raise EngineError(
            f"The model gave a logit of {logits[best]} for this request. Its weights may be "
            "damaged, or overflow their type: try dtype='float32'."
        )
    return best


def _largest(values: Floats, count: int) -> Indices:
    """Return the indices of the `count` largest, rising. Among equals the lowest win."""
    least = np.partition(values, -count)[-count]
    indices = np.flatnonzero(values >= least)
    if surplus := len(indices) - count:
        indices = np.delete(indices, np.flatnonzero(values[indices] == least)[-surplus:])
    return indices


def _nucleus(weights: Floats, top_p: float) -> Indices:
    """Return the indices of the fewest weights that make up `top_p` of the total, rising."""
    total = float(weights.sum())
    # All that lie below this floor weigh less than what top-p drops, so they need no sorting.
    floor = min(1.0, total * (1 - top_p) / len(weights))
    candidates = np.flatnonzero(weights >= floor)
    weights = weights[candidates]
    running = np.sort(weights)[::-1].cumsum(dtype=np.float64)
    count = min(int(running.searchsorted(top_p * total)) + 1, len(weights))
    return candidates[_largest(weights, count)]


def _locate(weights: Floats, uniform: float) -> tuple[int, float]:
    """Return the index that `uniform` falls in, never one of no weight, and how far into it."""
    running = weights.cumsum(dtype=np.float64)
    target = min(uniform * running[-1], math.nextafter(running[-1], 0))
    index = int(running.searchsorted(target, side="right"))
    before = running[index - 1] if index else 0.0
    return index, float((target - before) / (running[index] - before))
