"""Drafting a sequence's next tokens, so that one step can check several."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence


class Drafter(ABC):
    """Proposes draft tokens for one sequence. Runs on the engine thread.

    The engine keeps a draft token only if it samples the same one there, so a drafter decides
    how fast the output comes, and never what it is.
    """

    @abstractmethod
    def propose(self, new_token_ids: Sequence[int], limit: int, min_chance: float) -> Sequence[int]:
        """Return up to `limit` tokens that are likely to come next, or none.

        `new_token_ids` is what the sequence has gained since the last call; at first, all of it.
        It never holds a rejected token. Steps that have no room for a draft skip the call.
        A token costs more than it saves unless its chance of being kept, which takes all those
        before it to be right too, is at least `min_chance`. That rises with the batch's size.
        After an exception, or an id that the model lacks, the sequence goes on without drafts.
        """


class DrafterFactory(ABC):
    """Makes drafters that share something large, such as a model. Runs on the engine thread."""

    @abstractmethod
    def __call__(self) -> Drafter:
        """Return the drafter of one sequence."""

    @abstractmethod
    def load(self) -> None:
        """Take the memory, before any drafter is made and again on waking. It may import torch.

        An error fails the start or the swap. After a wake, sequences go on without drafts.
        """

    @abstractmethod
    def unload(self) -> None:
        """Give back what `load` took, as the engine sleeps, drops its model or closes."""
