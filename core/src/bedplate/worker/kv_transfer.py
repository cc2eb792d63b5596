"""A rank's KV connector, with its faults kept away from requests."""

from __future__ import annotations

from loguru import logger

from bedplate.checkpoint.fingerprint import Fingerprint
from bedplate.plugin import Cache, ModelError
from bedplate.plugin.errors import summarise
from bedplate.plugin.experimental import Prefix
from bedplate.worker.config import WorkerConfig


class Transfer:
    def __init__(self, launch: WorkerConfig, fingerprint: Fingerprint) -> None:
        fingerprint.learn_contents()
        if changed := fingerprint.first_changed():
            raise ModelError(f"{changed} changed while it was being loaded. Load it again.")
        self.connector = launch.hooks.kv_connector(launch.config, fingerprint.checksum())
        self._name = launch.config.settings.kv_connector
        self._reported: set[tuple[str, type]] = set()

    def load(self, prefix: Prefix, num_present: int, cache: Cache) -> int:
        if not self._may_see(prefix):
            return 0
        try:
            count = self.connector.load(prefix, num_present, cache)
            if not (isinstance(count, int) and 0 <= count <= len(prefix.blocks) - num_present):
                raise ValueError(f"it claims to have filled {count!r} blocks")
        except Exception as error:
            self._report("load", error)
            return 0
        return count

    def save(self, prefix: Prefix, cache: Cache) -> None:
        if not self._may_see(prefix):
            return
        try:
            self.connector.save(prefix, cache)
        except Exception as error:
            self._report("save", error)

    def _may_see(self, prefix: Prefix) -> bool:
        """A connector that matches by tokens alone would share a prompt across salts."""
        return prefix.salt_digest is None or self.connector.supports_salt

    def _report(self, task: str, error: Exception) -> None:
        """It may well fail for every request."""
        level = "DEBUG" if (task, type(error)) in self._reported else "WARNING"
        self._reported.add((task, type(error)))
        message = "The KV connector {!r} failed to {} a prompt: {}. Requests go on without it."
        logger.log(level, message, self._name, task, summarise(error))
