"""`Peer`: a consumer's connection to the matching rank of one producer."""

from __future__ import annotations

import mmap
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack

import numpy as np
from torch import Tensor

from bedplate.plugin import Logger
from bedplate.plugin.experimental import KvEntries
from bedplate_nixl.agent import Agent
from bedplate_nixl.layout import Layout
from bedplate_nixl.messages import MAX_PAGES, Channel, Found, Hello, Lookup, Place
from bedplate_nixl.options import Address, NixlOptions

_REST_FACTOR = 6
"""A peer that has stalled is not asked for this many timeouts, or every prompt would wait."""
_STALL_SHARE = 0.2
"""Any failure that took this share of the timeout is a stall, as that of a lost machine does."""

_log = Logger("nixl")


class Peer:
    """Reads entries from a producer, and connects whenever it must. One thread calls `fetch`."""

    def __init__(self, address: Address, entries: KvEntries, options: NixlOptions) -> None:
        self.replica_ports: list[int] = []
        """Where the producer's other replicas listen, once it has said so."""
        self._address, self._entries, self._options = address, entries, options
        self._layout = Layout(entries.shapes)
        self._channel: Channel | None = None
        self._connection = ExitStack()
        self._closing = threading.Event()
        self._rests_until = 0.0
        self._last_warning = ""

    def fetch(self, keys: list[str]) -> list[Mapping[str, Tensor]]:
        """Return these entries, up to the first that it lacks. A failure gives none, and warns."""
        if self._closing.is_set() or time.monotonic() < self._rests_until:
            return []
        was_connected, start = self._channel is not None, time.monotonic()
        try:
            blocks = self._read(keys)
        except Exception as error:  # NIXL's errors have no base class of their own.
            self.disconnect()
            if was_connected and not isinstance(error, TimeoutError):
                return self.fetch(keys)  # It may have restarted, or loaded its model again.
            now, timeout_s = time.monotonic(), self._options.timeout_seconds
            if isinstance(error, TimeoutError) or now - start > _STALL_SHARE * timeout_s:
                self._rests_until = now + _REST_FACTOR * timeout_s
            self._warn(error)
            return []
        self._last_warning = ""
        return blocks

    def interrupt(self) -> None:
        """End another thread's `fetch` soon, and refuse any more."""
        self._closing.set()
        if channel := self._channel:
            channel.interrupt()

    def disconnect(self) -> None:
        self._channel = None
        self._connection.close()

    def _connect(self) -> None:
        timeout_s = self._options.timeout_seconds
        self._channel = Channel(socket.create_connection(self._address, timeout_s), timeout_s)
        self._connection.callback(self._channel.close)
        hello = self._channel.receive(Hello)
        ours = self._entries.identity
        if differing := [name for name in ours if hello.identity.get(name) != ours[name]]:
            name = differing[0]
            raise ValueError(
                f"its {name} is {hello.identity.get(name)!r:.80}, and this rank's is "
                f"{ours[name]!r}. Give both engines the same model and settings"
            )
        size = self._entries.batch_blocks * MAX_PAGES * self._layout.page_bytes
        # A new buffer each time, which no read of an earlier connection can still reach.
        self._buffer = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        self._connection.callback(delattr, self, "_buffer")
        self._agent = Agent(self._buffer, self._options.ucx_config(self._address), is_passive=False)
        self._connection.callback(self._agent.close)
        self._agent.connect(hello.export.metadata)
        self._base, self.replica_ports = hello.export.address, hello.replica_ports

    def _look_up(self, keys: list[str]) -> list[Place]:
        assert self._channel
        self._channel.send(Lookup(keys=keys))
        return self._channel.receive(Found).places[: len(keys)]

    def _read(self, keys: list[str]) -> list[Mapping[str, Tensor]]:
        if self._channel is None:
            self._connect()
        if not (places := self._look_up(keys)):
            return []
        size = self._layout.page_bytes
        sources = [self._base + page * size for place in places for page in place.pages]
        self._agent.read(sources, size, self._options.timeout_seconds, self._closing)
        blocks: list[Mapping[str, Tensor]] = []
        start = 0
        # The producer may have given an entry's pages to another while they were being read.
        for before, after in zip(places, self._look_up(keys), strict=False):
            if before != after:
                break
            end = start + len(before.pages) * size
            blocks.append(self._layout.unpack(bytearray(self._buffer[start:end].data)))
            start = end
        return blocks

    def _warn(self, error: Exception) -> None:
        """Warn when a peer begins to fail, and not again for every prompt."""
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        if reason != self._last_warning and not self._closing.is_set():
            _log.warning(f"Prompts are computed here, as {self._address} gave none: {reason}.")
        self._last_warning = reason
