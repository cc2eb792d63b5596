"""Decides when a draft model's tokens are worth their time."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from time import perf_counter

from bedplate.builtin.draft.model import DraftModel
from bedplate.plugin.experimental import Drafter, DrafterFactory

# Drafting stops while it has lost more than it gained. This share of the time goes to new tries.
_TRIAL_SHARE = 0.02
# In the target's steps: what the first drafts may lose, and the most that is saved up.
_FIRST_CREDIT, _MOST_CREDIT = 2, 16
# A draft that sees only a sequence's end also sees its first tokens, on which attention rests.
_FIRST_TOKENS, _FEWEST_TOKENS = 4, 128
# A token's chance is learnt for each of these grades of the draft model's own confidence.
_GRADES = 5
_MEMORY = 12


def _blend(mean: float, value: float) -> float:
    return mean + (value - mean) / _MEMORY


class ModelDrafters(DrafterFactory):
    """The draft model, and the account of time that all its sequences share."""

    def __init__(self, model: DraftModel) -> None:
        self.model = model
        self.credit: float = _FIRST_CREDIT
        """What drafts have gained, less what they have cost, in the target's time for a token."""
        self.num_turns = 0
        self.busy_s = 0.0
        self.prompt_token_s = 0.0
        """What the draft model takes to read a token."""

    def __call__(self) -> Drafter:
        return ModelDrafter(self)

    def load(self) -> None:
        self.model.load()
        prompt = range(min(_FEWEST_TOKENS, self.model.context - 1))
        for salt in "first", "second":  # The first pass also touches the memory.
            started = perf_counter()
            self.model.extend(prompt, salt, 1, lambda *_: False)
            self.prompt_token_s = (perf_counter() - started) / len(prompt)

    def unload(self) -> None:
        self.model.unload()


class ModelDrafter(Drafter):
    """Drafts one sequence, and learns how far to trust the draft model on it."""

    def __init__(self, shared: ModelDrafters) -> None:
        self._shared = shared
        # The hook is not told whose sequence this is, so none may reuse another's prefix.
        self._salt = secrets.token_hex(16)
        self._token_ids: list[int] = []
        self._window_start = self._window_end = 0
        self._predicted: list[tuple[int, int]] = []
        """The draft model's latest tokens, each with its grade. The last may not be proposed."""
        self._num_proposed = 0
        self._chances = [0.25 + 0.7 * (grade + 0.5) / _GRADES for grade in range(_GRADES)]
        self._usual_chance = 0.7
        self._last_turn: tuple[int, float] | None = None

    def propose(self, new_token_ids: Sequence[int], limit: int, min_chance: float) -> list[int]:
        shared = self._shared
        self._token_ids += new_token_ids
        # Since its last turn, every sequence in the batch has had one, and the target a step.
        shared.num_turns += 1
        last, self._last_turn = self._last_turn, (shared.num_turns, perf_counter() - shared.busy_s)
        if last is None:
            return []
        token_s = (self._last_turn[1] - last[1]) / (shared.num_turns - last[0])
        gain = self._score(new_token_ids) - self._num_proposed * min_chance
        shared.credit = min(shared.credit + gain + _TRIAL_SHARE, _MOST_CREDIT)
        self._predicted, self._num_proposed = [], 0
        limit = min(limit, shared.model.options.max_draft, shared.model.context // 4)
        if shared.credit <= 0 or token_s <= 0 or not limit:
            return []

        started = perf_counter()
        self._draft(self._window(limit, shared.credit * token_s), limit, min_chance, token_s)
        spent_s = perf_counter() - started
        shared.busy_s += spent_s
        shared.credit -= spent_s / token_s
        return [token for token, _ in self._predicted[: self._num_proposed]]

    def _score(self, new_token_ids: Sequence[int]) -> int:
        """Learn from the predictions that have been tried, and return how many were kept."""
        num_right = 0
        for (token, grade), actual in zip(self._predicted, new_token_ids, strict=False):
            self._chances[grade] = _blend(self._chances[grade], token == actual)
            self._usual_chance = _blend(self._usual_chance, token == actual)
            if token != actual:
                break
            num_right += 1
        return min(num_right, self._num_proposed)

    def _window(self, limit: int, affordable_s: float) -> list[int]:
        """Return what the draft model reads. Moving its start costs a pass over all of it."""
        shared, length = self._shared, len(self._token_ids)
        context = shared.model.context
        affordable = int(affordable_s / shared.prompt_token_s) if shared.prompt_token_s else length
        wanted = min(max(affordable, _FEWEST_TOKENS), context // 2, length)
        size, unread = length - self._window_start, length - self._window_end
        if unread > wanted or not wanted / 2 < size <= context - limit - _FIRST_TOKENS:
            self._window_start = length - wanted
        start, self._window_end = self._window_start, length
        return self._token_ids[: min(start, _FIRST_TOKENS)] + self._token_ids[start:]

    def _draft(self, window: list[int], limit: int, min_chance: float, token_s: float) -> None:
        chance, latest = 1.0, None

        def take(token: int, confidence: float) -> bool:
            nonlocal chance, latest
            grade = min(int(confidence * _GRADES), _GRADES - 1)
            self._predicted.append((token, grade))
            chance *= self._chances[grade]
            self._num_proposed += chance >= min_chance
            # The first token's time includes reading the prompt, so it says nothing of the next.
            now, before = perf_counter(), latest
            cost, latest = 0 if before is None else (now - before) / token_s, now
            return chance * self._usual_chance > max(min_chance, cost)

        self._shared.model.extend(window, self._salt, limit, take)
