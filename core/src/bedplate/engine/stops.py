"""A request's stop strings and token rules, and the search for stops in streamed text."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Iterable
from weakref import WeakValueDictionary

import numpy as np

from bedplate.engine.validation import check_token_ids
from bedplate.plugin import SamplingParams


class StopMatcher:
    """A request's stop strings, indexed. It keeps no state, so its sequences share it."""

    def __init__(self, stops: Iterable[str]) -> None:
        from ahocorasick_rs import AhoCorasick, Implementation

        self._stops = sorted(stops)
        self._initials = {stop[0] for stop in self._stops}
        # The library's own choice, a DFA, can take hundreds of megabytes for long stops.
        self._automaton = AhoCorasick(self._stops, implementation=Implementation.ContiguousNFA)

    def advance(self, tail: str, new: str, *, may_stop: bool) -> tuple[str, str | None]:
        """Return the end of `tail + new` that must not be sent, and the stop found, if any.

        That end starts at the stop, or else is the longest that could still become one.
        `tail` is what the last call returned.
        """
        text = tail + new
        if self._initials.isdisjoint(text):
            return "", None
        if may_stop and self._automaton.find_matches_as_indexes(text):
            # The automaton gives the stop that ends first, and we want the one that starts first.
            # One that lies wholly in `tail` came before `min_tokens`, and does not count.
            matches = [
                (start, stop)
                for stop in self._stops
                if (start := text.find(stop, max(0, len(tail) - len(stop) + 1))) >= 0
            ]
            if matches:
                start, stop = min(matches)
                return text[start:], stop
        # A character is dropped only once, so on average this tests one tail for each.
        while text and not self._begins_stop(text):
            text = text[1:]
        return text, None

    def _begins_stop(self, text: str) -> bool:
        """Stops that continue a text come right after it in sorted order."""
        index = bisect_right(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


class StopFilter:
    """Passes one sequence's text on, except what is a stop string or could still become one.

    Stops are sought in the text that is sent, and also in that text with its skipped special
    tokens spelt out.
    """

    def __init__(self, matcher: StopMatcher | None) -> None:
        self._matcher = matcher
        self._held = ""
        self._tail = ""
        self._spelt_tail = ""
        self._is_sent = bytearray()
        """For each character of `_spelt_tail`, 1 unless it is a skipped token's."""
        self.found: str | None = None
        """The stop string that ended the text."""

    def push(self, new: str, *, may_stop: bool, skipped: str = "") -> str:
        """Return the text that is now safe to send. `skipped` is matched, but never sent."""
        if not self._matcher:
            return new
        text = self._held + new
        is_spelt_alike = not skipped and self._spelt_tail == self._tail
        self._tail, found = self._matcher.advance(self._tail, new, may_stop=may_stop)
        self._spelt_tail, found_spelt = (
            (self._tail, found)
            if is_spelt_alike
            else self._matcher.advance(self._spelt_tail, skipped + new, may_stop=may_stop)
        )
        self._is_sent += bytes(len(skipped)) + b"\1" * len(new)
        del self._is_sent[: len(self._is_sent) - len(self._spelt_tail)]

        ends = [(len(self._tail), found), (self._is_sent.count(1), found_spelt)]
        stopped = [(size, stop) for size, stop in ends if stop]
        size, self.found = max(stopped or ends, key=lambda end: end[0])
        safe = len(text) - size
        self._held = "" if self.found else text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Return the held text, since no stop string will complete it."""
        held, self._held = self._held, ""
        return held


class TokenRules:
    """`logit_bias`, `stop_token_ids` and `stop`, checked and indexed. It is immutable."""

    def __init__(
        self,
        params: SamplingParams,
        model_ends: Collection[int],
        vocab_size: int,
        suppressed: Collection[int] = (),
    ) -> None:
        biased = check_token_ids(params.logit_bias, vocab_size, "logit_bias")
        biases = dict(zip(biased, params.logit_bias.values(), strict=True))
        biases |= dict.fromkeys(suppressed, -np.inf)
        self.bias_ids = np.fromiter(biases, np.intp)
        self.biases = np.fromiter(biases.values(), np.float32)
        self.stop_ids = frozenset(
            check_token_ids(params.stop_token_ids, vocab_size, "stop_token_ids")
        )
        self.ends = self.stop_ids if params.ignore_eos else self.stop_ids.union(model_ends)
        """The tokens that end a completion."""
        self.end_ids = np.fromiter(self.ends, np.intp)
        self.stops = StopMatcher(params.stop) if params.stop else None


class TokenRulesCache:
    """Gives one model's requests the same `TokenRules` for equal values, while any is using it.

    It goes by value because a server submits each prompt of a request in a call of its own.
    """

    def __init__(
        self, model_ends: Collection[int], vocab_size: int, suppressed: Collection[int] = ()
    ) -> None:
        self._of_model = model_ends, vocab_size, suppressed
        self._in_use: WeakValueDictionary[object, TokenRules] = WeakValueDictionary()

    def get(self, params: SamplingParams) -> TokenRules:
        key = (
            tuple(params.logit_bias),
            tuple(params.logit_bias.values()),
            tuple(params.stop_token_ids),
            tuple(params.stop),
            params.ignore_eos,
            params.cache_salt,  # or a quick start would tell one client what another sent
        )
        rules = self._in_use.get(key)
        if rules is None:
            rules = self._in_use[key] = TokenRules(params, *self._of_model)
        return rules
