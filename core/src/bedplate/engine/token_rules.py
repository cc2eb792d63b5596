"""The tables that a request's biases and stops become, built once for all its sequences."""

from __future__ import annotations

from collections.abc import Collection
from weakref import WeakValueDictionary

import numpy as np

from bedplate.engine.stops import StopMatcher
from bedplate.engine.validation import check_token_ids
from bedplate.plugin import SamplingParams


class TokenRules:
    """`logit_bias`, `stop_token_ids` and `stop`, checked and indexed. Nothing changes it."""

    def __init__(
        self, params: SamplingParams, model_ends: Collection[int], vocab_size: int
    ) -> None:
        biased = check_token_ids(params.logit_bias, vocab_size, "logit_bias")
        self.bias_ids = np.array(biased, np.intp)
        self.biases = np.fromiter(params.logit_bias.values(), np.float32)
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

    def __init__(self, model_ends: Collection[int], vocab_size: int) -> None:
        self._model_ends = model_ends
        self._vocab_size = vocab_size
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
            rules = self._in_use[key] = TokenRules(params, self._model_ends, self._vocab_size)
        return rules
