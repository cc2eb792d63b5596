"""`Server`: answers consumers' handshakes and lookups, for one of a producer's ranks."""

from __future__ import annotations

import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from bedplate_nixl.messages import Channel, Found, Hello, Lookup
from bedplate_nixl.options import Address
from bedplate_nixl.store import Store

_MAX_CONSUMERS = 256
_RETRY_S = 0.05

_servers: list[Server] = []


class Server:
    """Listens on a port, with a thread for each consumer."""

    def __init__(self, address: Address, store: Store, greet: Callable[[], Hello]) -> None:
        self._store, self._greet = store, greet
        self._owner = threading.current_thread(), address
        # A worker starts a new model's connector before it closes the old one, so they share.
        if earlier := next((x for x in _servers[:] if x._owner == self._owner), None):
            self._listener: socket.socket = earlier._listener.dup()
        else:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            self._listener = socket.create_server(address, family=family)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._consumers: dict[threading.Thread, Channel] = {}
        self._stopper, self._stopped = socket.socketpair()
        self._thread = threading.Thread(target=self._accept, name="bedplate-nixl", daemon=True)
        self._thread.start()
        _servers.append(self)

    def close(self) -> None:
        _servers.remove(self)
        self._stopper.send(b"\0")
        self._thread.join()
        for thread, channel in self._consumers.items():
            channel.interrupt()
            thread.join()
        for each in self._listener, self._stopper, self._stopped:
            each.close()

    def _accept(self) -> None:
        with selectors.PollSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            selector.register(self._stopped, selectors.EVENT_READ)
            while all(key.fileobj is self._listener for key, _ in selector.select()):
                try:
                    self._admit(self._listener.accept()[0])
                except OSError:
                    # It may have left, or gone to the server that shares. But if descriptors have
                    # run out it is still there, and this would spin.
                    time.sleep(_RETRY_S)

    def _admit(self, connection: socket.socket) -> None:
        self._consumers = {t: channel for t, channel in self._consumers.items() if t.is_alive()}
        if len(self._consumers) >= _MAX_CONSUMERS:
            # The oldest may be a lost machine's. If not, its consumer connects again.
            oldest = next(iter(self._consumers))
            self._consumers.pop(oldest).interrupt()
            oldest.join()
        channel = Channel(connection, None)
        thread = threading.Thread(
            target=self._serve, args=[channel], name="bedplate-nixl-consumer", daemon=True
        )
        thread.start()
        self._consumers[thread] = channel

    def _serve(self, channel: Channel) -> None:
        with suppress(OSError, ValueError):  # That costs the consumer its connection, and no more.
            channel.send(self._greet())
            while True:
                channel.send(Found(places=self._store.find(channel.receive(Lookup).keys)))
        channel.close()
