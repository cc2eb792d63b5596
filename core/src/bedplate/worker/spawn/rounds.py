"""One call to several workers: their progress, their votes and their answers."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from typing import Any

from bedplate.plugin import BedplateError, Progress
from bedplate.worker.spawn.link import Link
from bedplate.worker.spawn.messages import Done, Failed, Objection, Progressed, Reply, Vote


class Round:
    def __init__(self, links: Iterable[Link], progress: Progress | None, is_brief: bool) -> None:
        self._is_brief = is_brief
        self._links = list(links)
        self._progress = progress
        self._results: dict[Link, Any] = {}
        self._votes: dict[Link, int | None] = {}
        self._cancellation: BaseException | None = None
        self._failures: list[tuple[Link, BedplateError]] = []
        self._objector: Link | None = None
        """Of the present vote."""

    @property
    def is_over(self) -> bool:
        return all(link in self._results for link in self._links)

    def awaits(self, link: Link) -> bool:
        """Whether it has no reason to take longer than a step would."""
        return (self._is_brief or self._objector is not None) and self._is_pending(link)

    def is_held_up_by(self, link: Link) -> bool:
        return bool(self._votes or self._results) and self._is_pending(link)

    def hear(self, link: Link, message: object) -> None:
        match message:
            case Done(result, counters):
                self._results[link], link.counters = result, counters
            case Failed():
                self._results[link] = None
                self._failures.append((link, message.with_cause()))
            case Objection(failure):
                self._objector = self._objector or link
                self._failures.append((link, failure.with_cause()))
                _reply(link, None)
            case Vote(value):
                self._votes[link] = value
            case Progressed():
                if link is self._links[0]:
                    self._report(message)
                _reply(link, not (self._cancellation or self._failures))
        self._count_votes()

    def drop(self, link: Link, error: BedplateError) -> None:
        """Go on without it. If it has made the others fail, its loss is the better reason."""
        if link in self._links:
            self._links.remove(link)
            self._failures = [(by, error if by is link else was) for by, was in self._failures]
            self._count_votes()

    def results(self) -> list[Any]:
        """Raise the first failure. Those of ranks that have since been lost harmed nobody else."""
        if any(link in self._links for link, _ in self._failures):
            raise self._cancellation or self._failures[0][1]
        return [self._results[link] for link in self._links]

    def _is_pending(self, link: Link) -> bool:
        return link in self._links and link not in self._votes and link not in self._results

    def _report(self, message: Progressed) -> None:
        try:
            if self._progress:
                self._progress(*message)
        except BaseException as reason:
            self._cancellation = reason

    def _count_votes(self) -> None:
        if any(map(self._is_pending, self._links)):
            return
        values = [self._votes.get(link) for link in self._links]
        numbers = [value for value in values if value is not None]
        for link in self._links:
            if link in self._votes:
                _reply(link, min(numbers) if len(numbers) == len(values) else None)
        self._votes, self._objector = {}, None


def _reply(link: Link, value: object) -> None:
    link.send(pickle.dumps(Reply(value)))
