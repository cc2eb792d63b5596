"""Finds stop strings in text that arrives a token at a time."""

from __future__ import annotations

from collections.abc import Sequence


class StopFilter:
    """Passes text on, except what is a stop string or could still become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None
        """The stop string that ended the text."""

    def push(self, new: str, *, may_stop: bool) -> str:
        """Return the text that is now safe to send."""
        if not self._stops:
            return new
        text = self._held + new
        if may_stop:
            # A stop that lies wholly in the held text came too early to count.
            matches = [
                (start, len(stop), stop)
                for stop in self._stops
                if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
            ]
            if matches:
                start, _, self.found = min(matches)
                self._held = ""
                return text[:start]
        safe = min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Return the held text, since no stop string will complete it."""
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, stop: str) -> int:
    """Return where the longest tail of `text` that only begins `stop` starts, or its length."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
