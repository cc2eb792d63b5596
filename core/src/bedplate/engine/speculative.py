"""Speculative decoding: asks a plugin's drafters for draft tokens, and contains their faults."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from weakref import WeakKeyDictionary

from loguru import logger

from bedplate.engine.request import Sequence
from bedplate.engine.validation import check_token_ids
from bedplate.plugin import Config
from bedplate.plugin.errors import summarise
from bedplate.plugin.experimental import Drafter, DrafterFactory

# A step's fixed cost, mostly reading the weights, in rows. Too low a figure only makes for caution.
_FIXED_ROWS = 3
# In a larger batch a draft token costs nearly all that it can save.
_MOST_SEQUENCES = 32


@dataclass
class _DraftState:
    """One sequence's drafter, and how many of its tokens that has seen."""

    drafter: Drafter | None = None
    num_told: int = 0
    has_failed: bool = False


class Speculator:
    """Keeps a drafter for each sequence, from its first chance of a draft until it is dropped."""

    def __init__(self, config: Config, make_drafter: Callable[[], Drafter]) -> None:
        self._name = config.settings.speculative
        self._vocab_size = config.model.vocab_size
        self._make_drafter = make_drafter
        self._states: WeakKeyDictionary[Sequence, _DraftState] = WeakKeyDictionary()
        self._has_warned = False
        self._factory = make_drafter if isinstance(make_drafter, DrafterFactory) else None
        self._is_loaded = self._factory is None

    def load(self) -> None:
        if self._factory and not self._is_loaded:
            self._factory.load()
        self._is_loaded = True

    def unload(self) -> None:
        was_loaded, self._is_loaded = self._is_loaded, False
        if self._factory and was_loaded:
            self._factory.unload()

    def follow(self, *, is_awake: bool) -> None:
        """Load or unload as the model has. A failure costs only the drafts."""
        try:
            self.load() if is_awake else self.unload()
        except Exception as error:
            self._report(error)

    def pays_for(self, batch_size: int) -> bool:
        return self._is_loaded and batch_size <= _MOST_SEQUENCES

    def propose(self, sequence: Sequence, limit: int, batch_size: int) -> list[int]:
        """Return up to `limit` valid token ids, whatever the drafter does."""
        state = self._states.get(sequence) or self._states.setdefault(sequence, _DraftState())
        if state.has_failed:
            return []
        new_ids = sequence.token_ids[state.num_told :]
        state.num_told = len(sequence.token_ids)
        # A draft token costs a row. If accepted, it saves a row and its share of the fixed cost.
        min_chance = batch_size / (batch_size + _FIXED_ROWS)
        try:
            if state.drafter is None:
                state.drafter = self._make_drafter()
            draft = state.drafter.propose(new_ids, limit, min_chance)
            return check_token_ids(islice(draft, limit), self._vocab_size, "its draft")
        except (Exception, SystemExit) as error:
            state.has_failed = True
            self._report(error)
            return []

    def _report(self, error: BaseException) -> None:
        logger.opt(exception=error).debug("The drafter {!r} failed", self._name)
        if not self._has_warned:  # It may well fail for every sequence.
            self._has_warned = True
            logger.warning(
                "The drafter {!r} failed: {}. Sequences for which it fails go on without drafts. "
                "Update the plugin, or unset `speculative`.",
                self._name,
                summarise(error),
            )
