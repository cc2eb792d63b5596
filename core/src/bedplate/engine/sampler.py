"""Sampling: turns a row of logits into a token, without any state shared among sequences."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from random import Random
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bedplate.engine.outputs import Logprob
from bedplate.engine.stops import TokenRules
from bedplate.plugin import (
    BackgroundProcessor,
    EngineError,
    LogitsProcessor,
    RequestError,
    RowSampling,
    SamplingParams,
)

Floats: TypeAlias = NDArray[np.float32]
Indices: TypeAlias = NDArray[np.intp]

_GREEDY_BELOW = 1e-5
_LARGEST = float(np.finfo(np.float32).max)
_MOST_TOKENS = 2**31 - 1
_GREEDY = RowSampling(temperature=0)
_GROUP_SIZE = 256
_FOLDS = 16
_USUAL_TAIL = 512


class Sampler:
    """Chooses one sequence's tokens, with one uniform draw for each unless it is greedy."""

    def __init__(
        self,
        params: SamplingParams,
        rules: TokenRules,
        *,
        prompt_ids: Indices,
        processors: Sequence[LogitsProcessor],
        seed: int,
        index: int,
    ) -> None:
        """`prompt_ids` come from `penalised_in_prompt`."""
        self._params = params
        self._rules = rules
        self._processors = processors
        self._background = [each for each in processors if isinstance(each, BackgroundProcessor)]
        self._random = Random(index << 64 | seed % 2**64)
        self._next_draw: float | None = None
        """A draw that a device was given. It stays the next one until a token has used it."""
        self._is_greedy = params.temperature < _GREEDY_BELOW or params.top_k == 1
        is_penalised = (
            params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        )
        self._penalties = _Penalties(params, prompt_ids) if is_penalised else None
        self._always_edits = bool(rules.biases.size or processors or is_penalised)

    def sample(self, logits: Floats, generated: Sequence[int], forced: int | None = None) -> int:
        """Return the token that follows `generated`. `logits` is left as it is."""
        best = _likeliest(logits)
        if forced is not None:  # Processors still see it, since they may keep state.
            logits, best = np.full_like(logits, -np.inf), forced
            logits[forced] = 0
        if self._always_edits or len(generated) < self._params.min_tokens:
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

    def row_sampling(self, num_generated: int) -> RowSampling | None:
        """Return what a device needs to choose as `sample` would, or None if logits are edited."""
        params = self._params
        if self._always_edits or num_generated < params.min_tokens:
            return None
        if self._is_greedy:
            return _GREEDY
        self._next_draw = self._take_draw()
        return RowSampling(
            temperature=min(params.temperature, _LARGEST),
            top_k=min(max(params.top_k, 0), _MOST_TOKENS),
            min_p=params.min_p,
            top_p=params.top_p,
            draw=self._next_draw,
        )

    def spend_draw(self) -> None:
        """Record that a device has chosen a token with what `row_sampling` gave it."""
        self._next_draw = None

    def prepare(self, generated: Sequence[int]) -> list[Future[Any]]:
        """Start the processors' background work, which must end before the next `sample`."""
        return [processor.prepare(generated) for processor in self._background]

    def _edit(self, logits: Floats, generated: Sequence[int]) -> Floats:
        if self._rules.biases.size:
            logits[self._rules.bias_ids] += self._rules.biases
        if len(generated) < self._params.min_tokens:
            logits[self._rules.end_ids] = -np.inf
        for processor in self._processors:
            processor(generated, logits)
        if self._penalties:
            self._penalties.apply(logits)
        return logits

    def _take_draw(self) -> float:
        draw, self._next_draw = self._next_draw, None
        return self._random.random() if draw is None else draw

    def _draw(self, logits: Floats, highest: np.float32) -> int:
        ids, weights = weigh(logits, highest, self._params)
        chosen = pick(weights, self._take_draw())
        return chosen if ids is None else int(ids[chosen])


class _Penalties:
    """Applies the repetition, presence and frequency penalties, by counting generated tokens."""

    def __init__(self, params: SamplingParams, prompt_ids: Indices) -> None:
        self._params = params
        self._prompt_ids = prompt_ids
        self._places: dict[int, int] = {}
        # Unlike numpy's arrays these grow in place, and numpy reads them without a copy.
        self._ids = array("q")
        self._counts = array("d")

    def record(self, token: int) -> None:
        place = self._places.setdefault(token, len(self._ids))
        if place == len(self._ids):
            self._ids.append(token)
            self._counts.append(0)
        self._counts[place] += 1

    def apply(self, logits: Floats) -> None:
        ids = np.frombuffer(self._ids, np.int64)
        # Read first and written last, so that a token that the prompt also has is penalised once.
        penalised = self._penalise(logits[ids], np.frombuffer(self._counts))
        if self._prompt_ids.size:
            logits[self._prompt_ids] = self._penalise(logits[self._prompt_ids], 0)
        logits[ids] = penalised

    def _penalise(self, logits: Floats, counts: NDArray[np.float64] | int) -> NDArray[np.float64]:
        params = self._params
        before = logits.astype(np.float64)
        after = before
        if (factor := params.repetition_penalty) != 1:
            with np.errstate(over="ignore"):
                after = np.where(before > 0, before / factor, before * factor)
        if params.frequency_penalty:
            after = after - params.frequency_penalty * counts
        if params.presence_penalty:
            after = after - params.presence_penalty * (counts > 0)
        # However large, a penalty neither forbids a token nor allows a forbidden one.
        after = np.minimum(np.maximum(after, -_LARGEST), _LARGEST)
        return np.where(np.isfinite(before), after, before)


def penalised_in_prompt(params: SamplingParams, prompt: Iterable[int]) -> Indices:
    """Return the prompt's tokens that a penalty acts on. The prompt's samplers share them."""
    return np.fromiter(set(prompt) if params.repetition_penalty != 1 else (), np.intp)


def weigh(
    logits: Floats, highest: np.float32, params: SamplingParams
) -> tuple[Indices | None, Floats]:
    """Return the tokens that truncation leaves (None for all), and their unnormalised weights."""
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
    width = len(values) // _FOLDS
    if count * _FOLDS > width:
        return _down_to(np.partition(values, -count)[-count], values, count)
    # At least `count` values reach this floor, which takes a far shorter partition to find.
    peaks = values[: width * _FOLDS].reshape(_FOLDS, width).max(axis=0)
    peaks.partition(-count)
    (candidates,) = (values >= peaks[-count]).nonzero()
    values = values[candidates]
    kept: Indices = candidates[_down_to(np.partition(values, -count)[-count], values, count)]
    return kept


def _down_to(least: np.float32, values: Floats, count: int) -> Indices:
    """Return the indices of the `count` largest values, of which `least` is the smallest."""
    (indices,) = (values >= least).nonzero()
    if surplus := len(indices) - count:
        indices = np.delete(indices, np.flatnonzero(values[indices] == least)[-surplus:])
    return indices


def _nucleus(weights: Floats, top_p: float) -> Indices:
    """Return the indices of the fewest weights that make up `top_p` of the total, rising."""
    total = float(weights.sum())
    # All that lie below the last floor weigh less than what top-p drops, so they need no sorting.
    # The first leaves far fewer, and as a rule still enough.
    for share in (min(_USUAL_TAIL, len(weights)), len(weights)):
        (candidates,) = (weights >= min(1.0, total * (1 - top_p) / share)).nonzero()
        kept = weights[candidates]
        falling = np.sort(kept)[::-1]
        running = _running_sum(falling)
        if running[-1] >= top_p * total:
            break
    count = min(int(running.searchsorted(top_p * total)) + 1, len(kept))
    return candidates[_down_to(falling[count - 1], kept, count)]


def _locate(weights: Floats, uniform: float) -> tuple[int, float]:
    """Return the index that `uniform` falls in, and how far into it. Zero weights are skipped."""
    running = _running_sum(weights)
    total = running.item(-1)
    target = min(uniform * total, math.nextafter(total, 0))
    index = int(running.searchsorted(target, "right"))
    before = running.item(index - 1) if index else 0.0
    return index, (target - before) / (running.item(index) - before)


def _running_sum(weights: Floats) -> NDArray[np.float64]:
    """Return the cumulative sum in float64. `cumsum(dtype=np.float64)` converts more slowly."""
    return np.add.accumulate(weights.astype(np.float64))
