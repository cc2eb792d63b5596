"""Asks a plugin's drafters for guesses, and keeps their faults away from requests."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from weakref import WeakKeyDictionary

from loguru import logger

from bedplate.engine.sequence import SequenceState
from bedplate.engine.validation import check_token_ids
from bedplate.plugin import Config
from bedplate.plugin.experimental import Drafter
from bedplate.worker.plugins import summarise

# A step's fixed cost, mostly reading the weights, in rows. Too low a figure only makes for caution.
_FIXED_ROWS = 3
# In a larger batch a guess costs nearly all that it can save, so asking is a waste.
_MOST_SEQUENCES = 32


@dataclass
class _Track:
    drafter: Drafter | None = None
    num_told: int = 0
    has_failed: bool = False


class Speculator:
    """It makes a sequence's drafter at the first chance of a draft, and drops the two together."""

    def __init__(self, config: Config, make_drafter: Callable[[], Drafter]) -> None:
        self._name = config.settings.speculative
        self._vocab_size = config.model.vocab_size
        self._make_drafter = make_drafter
        self._tracks: WeakKeyDictionary[SequenceState, _Track] = WeakKeyDictionary()
        self._has_warned = False

    def pays_for(self, batch_size: int) -> bool:
        return batch_size <= _MOST_SEQUENCES

    def propose(self, sequence: SequenceState, limit: int, batch_size: int) -> list[int]:
        """Return up to `limit` valid token ids, whatever the drafter does."""
        track = self._tracks.get(sequence) or self._tracks.setdefault(sequence, _Track())
        if track.has_failed:
            return []
        news, track.num_told = sequence.token_ids[track.num_told :], len(sequence.token_ids)
        # A guess costs a row. If it is kept, it saves a row and its share of a step's fixed cost.
        min_chance = batch_size / (batch_size + _FIXED_ROWS)
        try:
            if track.drafter is None:
                track.drafter = self._make_drafter()
            draft = track.drafter.propose(news, limit, min_chance)
            return check_token_ids(islice(draft, limit), self._vocab_size, "its draft")
        except (Exception, SystemExit) as error:
            track.has_failed = True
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
