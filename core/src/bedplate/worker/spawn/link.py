"""The driver's line to one worker. Threads do the waiting, so a stuck worker blocks nobody."""

from __future__ import annotations

import pickle
import threading
from collections import deque
from collections.abc import Mapping
from queue import SimpleQueue
from typing import Any

from bedplate.plugin import DeviceError, Placement
from bedplate.plugin.experimental import WorkerProcess
from bedplate.worker.plugins import summarise
from bedplate.worker.spawn.messages import Beat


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
