"""The driver's line to one worker. Threads do the waiting, so a stuck worker blocks nobody."""

from __future__ import annotations

import pickle
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from queue import SimpleQueue
from typing import Any

from bedplate.executor.messages import (
    BEAT_INTERVAL_S,
    Beat,
    Done,
    Failed,
    Objection,
    Progressed,
    Reply,
    Vote,
)
from bedplate.plugin import BedplateError, DeviceError, Placement, Progress
from bedplate.plugin.errors import summarise
from bedplate.plugin.experimental import WorkerProcess


class Link:
    def __init__(
        self,
        process: WorkerProcess,
        placement: Placement,
        device: str | None,
        inbox: SimpleQueue[tuple[Link, object]],
    ) -> None:
        """The worker's messages go to `inbox`, and at last `death`."""
        self.process, self.placement = process, placement
        self.name = f"The worker process of device {device!r}"
        if placement.world_size > 1:
            self.name = (
                f"The worker of rank {placement.rank} (process {process.pid} on {process.machine})"
            )
        self.counters: Mapping[str, int] = {}
        self.num_steps_owed = 0
        self.logits: deque[Any] = deque()
        """Of steps that it has finished, and others of its replica have not."""
        self.silent_s = self.awaited_s = 0.0
        self.lagging_s = 0.0
        """For how long others have waited for it in a call, while it reported no progress."""
        self.death: DeviceError | None = None
        self._inbox = inbox
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        for work in (self._write, self._read):
            threading.Thread(
                target=work, name=f"bedplate-rank-{placement.rank}", daemon=True
            ).start()

    def send(self, pickled: bytes) -> None:
        self._outbox.put(pickled)

    def end(self, grace_s: float) -> None:
        self._outbox.put(pickle.dumps(None))
        self._outbox.put(None)
        self.process.end(grace_s)

    def _write(self) -> None:
        while (pickled := self._outbox.get()) is not None:
            self.process.send(pickled)

    def _read(self) -> None:
        try:
            while True:
                message = pickle.loads(self.process.receive())
                self.silent_s = 0
                if not isinstance(message, Beat):
                    self.lagging_s = 0
                    self._inbox.put((self, message))
        except EOFError as how:
            self.death = DeviceError(f"{self.name} {how}")
        except Exception as error:
            self.death = DeviceError(f"{self.name} cannot be heard: {summarise(error)}.")
        self._inbox.put((self, self.death))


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


_SILENCE_S = 30.0
# Time in which the driver did not look, perhaps being suspended itself, is no rank's fault.
_LONGEST_GAP_S = 1.5


class Watch:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._looked = time.monotonic()

    def find_late(
        self, links: Sequence[Link], call: Round | None
    ) -> tuple[Link, DeviceError] | None:
        now = time.monotonic()
        elapsed_s, self._looked = min(now - self._looked, _LONGEST_GAP_S), now
        for link in links:
            is_awaited = link.num_steps_owed or (call and call.awaits(link))
            link.awaited_s = link.awaited_s + elapsed_s if is_awaited else 0
            link.lagging_s = link.lagging_s + elapsed_s if call and call.is_held_up_by(link) else 0
            link.silent_s += elapsed_s
        # Outside a step, an SDK may well keep Python from running for long.
        patience_s = max(_SILENCE_S, self._timeout_s)
        late = [
            link
            for link in links
            if link.awaited_s > self._timeout_s
            or link.lagging_s > patience_s
            or link.silent_s > (_SILENCE_S if link.awaited_s else patience_s)
        ]
        if not late:
            return None
        quietest = max(links, key=lambda link: link.silent_s)
        if quietest.silent_s > 3 * BEAT_INTERVAL_S + elapsed_s:
            return quietest, DeviceError(
                f"{quietest.name} timed out: it has given no sign of life for "
                f"{quietest.silent_s:.0f} s. Check that it is not stopped or cut off."
            )
        others = "".join(f", nor has rank {link.placement.rank}" for link in late[1:])
        return late[0], DeviceError(
            f"{late[0].name} timed out: it has not answered in {self._timeout_s:g} s{others}. "
            "If it is just that slow, raise distributed_timeout_seconds."
        )
