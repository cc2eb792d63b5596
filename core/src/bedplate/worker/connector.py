"""`GuardedConnector`: runs a rank's KV connector and its transfers."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Collection, Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

from loguru import logger

from bedplate.checkpoint.fingerprint import Fingerprint
from bedplate.hooks.guard import clean_up
from bedplate.plugin import Cache, ModelError
from bedplate.plugin.errors import summarise
from bedplate.plugin.experimental import Prefix, Transfer
from bedplate.worker.config import WorkerConfig

# I/O that has just begun is waited for this long, since most of it is far quicker than a step.
_GRACE_S = 0.002


class _Paused(NamedTuple):
    transfer: Transfer[int]
    awaited: Future[Any] | None
    deadline: float

    @property
    def is_due(self) -> bool:
        return not self.awaited or self.awaited.done() or time.monotonic() > self.deadline


class GuardedConnector:
    """Calls a rank's KV connector. A fault there is logged, and harms no request.

    `start` and `advance` return the transfers that have ended, with the blocks that each filled.
    """

    def __init__(self, worker_config: WorkerConfig, fingerprint: Fingerprint) -> None:
        fingerprint.learn_contents()
        if changed := fingerprint.first_changed():
            raise ModelError(f"{changed} changed while it was being loaded. Load it again.")
        config, checksum = worker_config.config, fingerprint.checksum()
        short = config.model.rope.short_context if config.model.rope else None
        if short and short < config.max_model_len:  # Its keys differ from a short context's.
            checksum = hashlib.sha256(f"{checksum} long".encode()).hexdigest()
        self.inner = worker_config.hooks.kv_connector(config, checksum)
        self._name = config.settings.kv_connector
        self._reported: set[tuple[str, type]] = set()
        self._paused: dict[int, _Paused] = {}

    def start(
        self, number: int, prefix: Prefix, num_present: int | None, cache: Cache
    ) -> dict[int, int]:
        """Begin to load the blocks after `num_present` or, if that is None, to save them all."""
        # A connector that matches by tokens alone must not see a salted prompt.
        if prefix.salt_digest is not None and not self.inner.supports_salt:
            return {number: 0}
        self._paused[number] = _Paused(self._run(prefix, num_present, cache), None, 0)
        return self._resume(number)

    def advance(self, wanted: Collection[int], turn_s: float, wait_s: float) -> dict[int, int]:
        """Drop the transfers that are not `wanted`, and run the rest, the oldest first."""
        for number in self._paused.keys() - wanted:
            clean_up(self._paused.pop(number).transfer.close)
        ended: dict[int, int] = {}
        end = time.monotonic() + turn_s
        while self._paused:
            if not any(each.is_due for each in self._paused.values()):
                awaited = [each.awaited for each in self._paused.values() if each.awaited]
                wait(awaited, wait_s, FIRST_COMPLETED)
            if (due := next((n for n, x in self._paused.items() if x.is_due), None)) is None:
                break
            ended |= self._resume(due)
            wait_s = 0 if ended else _GRACE_S
            if time.monotonic() > end:
                break
        return ended

    def close(self) -> None:
        self.advance((), 0, 0)
        self.inner.close()

    def _resume(self, number: int) -> dict[int, int]:
        transfer = self._paused[number].transfer
        try:
            awaited = next(transfer)
        except StopIteration as end:
            del self._paused[number]
            return {number: end.value}
        self._paused[number] = _Paused(transfer, awaited, time.monotonic() + self.inner.timeout_s)
        return {}

    def _run(self, prefix: Prefix, num_present: int | None, cache: Cache) -> Transfer[int]:
        try:
            if num_present is None:
                yield from self._follow(self.inner.save(prefix, cache))
                return 0
            count = yield from self._follow(self.inner.load(prefix, num_present, cache))
            if not (isinstance(count, int) and 0 <= count <= len(prefix.blocks) - num_present):
                raise ValueError(f"it claims to have filled {count!r} blocks")
        except Exception as error:
            self._report("save" if num_present is None else "load", error)
            return 0
        return count

    def _follow(self, answer: object) -> Transfer[object]:
        """Return a blocking call's answer, or run a generator to its end and return that one's."""
        if not isinstance(answer, Generator):
            return answer
        try:
            while True:
                if not isinstance(awaited := next(answer), Future | None):
                    raise TypeError(f"it yielded {awaited!r}, not a Future or None")
                yield awaited
                if awaited and not awaited.done():
                    raise TimeoutError(f"it made no progress for {self.inner.timeout_s:g} s")
        except StopIteration as end:
            return end.value
        finally:
            answer.close()

    def _report(self, task: str, error: Exception) -> None:
        """Warn only once of each kind of error, since it may recur for every request."""
        level = "DEBUG" if (task, type(error)) in self._reported else "WARNING"
        self._reported.add((task, type(error)))
        message = "The KV connector {!r} failed to {} a prompt: {}. Requests go on without it."
        logger.log(level, message, self._name, task, summarise(error))
