"""The logits processor that constrains one sequence to its grammar."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from bedplate.plugin import BackgroundProcessor, RequestError, SequenceStart
from bedplate_server.structured.matchers import SUBJECTS, Matcher, explain_fault

# More threads than cores, so that quick masks do not queue behind slow ones.
_threads = ThreadPoolExecutor(32, thread_name_prefix="bedplate-grammar")


@lru_cache(maxsize=8)  # Shared by a request's sequences, since it may list every token as a stop.
def _end_tokens(ends: frozenset[int], stops: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """Return all end tokens, and those of them that are not the request's stop tokens.

    Only the latter are masked in mid-grammar: a stop token may be text that the grammar needs.
    """
    return list(ends), list(ends.difference(stops))


class GrammarProcessor(BackgroundProcessor):
    """Masks the tokens that the grammar forbids. Each next mask is computed on a thread."""

    def __init__(
        self, matcher: Matcher, sequence: SequenceStart, stop_token_ids: tuple[int, ...], param: str
    ) -> None:
        """`param` is the field to blame if the grammar cannot be followed."""
        self._param = param
        self._state, self._dummy_eos = matcher.state, matcher.dummy_eos
        self._vocab_size = sequence.vocab_size
        self._ends, self._model_ends = _end_tokens(sequence.end_token_ids, stop_token_ids)
        self._forbidden: Future[NDArray[np.bool_]] = Future()
        self._forbidden.set_result(self._find_forbidden())

    def prepare(self, generated: Sequence[int]) -> Future[NDArray[np.bool_]]:
        self._forbidden = _threads.submit(self._advance, generated[-1])
        return self._forbidden

    def __call__(self, generated: Sequence[int], logits: NDArray[np.float32]) -> None:
        np.putmask(logits, self._forbidden.result(), -np.inf)

    def _advance(self, token: int) -> NDArray[np.bool_]:
        self._state.consume_token(token)
        return self._find_forbidden()

    def _find_forbidden(self) -> NDArray[np.bool_]:
        """Return the mask of forbidden tokens. The dummy EOS is mapped to the real end tokens."""
        packed = np.frombuffer(self._state.compute_bitmask(), np.uint8)
        if fault := self._state.get_error():
            raise RequestError(
                f"{SUBJECTS[self._param]} cannot be followed: {explain_fault(fault)}. Simplify it.",
                self._param,
            )
        size = max(self._vocab_size, self._dummy_eos + 1)
        allowed = np.unpackbits(packed, count=size, bitorder="little").view(np.bool_)
        may_end = allowed[self._dummy_eos]
        allowed[[self._dummy_eos, *self._model_ends]] = False
        allowed[self._ends] |= may_end
        return ~allowed[: self._vocab_size]
