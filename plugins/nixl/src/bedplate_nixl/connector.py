"""`NixlConnector`: offers one rank's prompts to other engines, and gets theirs."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from bedplate.plugin import Cache, Config, SettingsError
from bedplate.plugin.experimental import KvConnector, KvEntries, Prefix, Transfer
from bedplate_nixl.exporter import Exporter
from bedplate_nixl.layout import Layout
from bedplate_nixl.messages import MAX_KEYS, MAX_PAGES, VERSION, Hello
from bedplate_nixl.options import Address, NixlOptions
from bedplate_nixl.server import Server
from bedplate_nixl.store import Store


class NixlConnector(KvConnector):
    """A producer copies each prompt's blocks to a buffer in host memory, from which peers read."""

    supports_salt = True

    def __init__(self, config: Config, checksum: str) -> None:
        self._options = options = config.options(NixlOptions)
        block_size = config.settings.block_size
        self._entries = KvEntries(config, checksum, version=VERSION, entry_tokens=block_size)
        self._layout = Layout(self._entries.shapes)
        self._store: Store | None = None
        self._handshake: dict[str, Any] = dict(self._entries.identity)
        # Peers have their own timeouts, of which a fetch may meet a few for each.
        self.timeout_s += 4 * options.timeout_seconds * len(options.peers)
        with ExitStack() as self._cleanup:
            if options.port is not None:
                self._start_producer(config, options.port)
            if options.peers:
                self._start_consumer(config)
            self._cleanup = self._cleanup.pop_all()

    def handshake(self) -> Mapping[str, Any]:
        return self._handshake

    def load(self, prefix: Prefix, num_present: int, cache: Cache) -> Transfer[int]:
        if not self._options.peers:
            return 0
        keys = self._entries.keys(prefix)

        def fetch(indices: range) -> Future[list[Mapping[str, Tensor]]]:
            return self._thread.submit(self._fetch, keys, indices)

        return (yield from self._entries.fill(prefix, num_present, cache, fetch))

    def save(self, prefix: Prefix, cache: Cache) -> Transfer[None]:
        if (store := self._store) is None:
            return
        keys = self._entries.keys(prefix)
        own = set(keys)
        store.touch(keys)
        try:
            for key, block in zip(keys, prefix.blocks, strict=True):
                if key not in store:
                    halves = [x for n in cache.paged_layers for x in cache.read_block(n, block)]
                    if not store.add(key, self._layout.pack(halves), own):
                        return
                    yield None
        finally:
            store.touch(keys)

    def close(self) -> None:
        self._cleanup.close()

    def _start_producer(self, config: Config, first_port: int) -> None:
        options, place, page_bytes = self._options, config.placement, self._layout.page_bytes
        if options.buffer_size < MAX_PAGES * page_bytes:
            raise SettingsError(
                f"nixl.buffer_size is {options.buffer_size:,} bytes, but one block may need "
                f"{MAX_PAGES * page_bytes:,}. Raise it."
            )
        address = Address(options.host, first_port + place.rank)
        size = config.settings.replica_size
        ports = range(first_port + place.rank % size, first_port + place.world_size, size)

        def greet() -> Hello:
            others = [port for port in ports if port != address.port]
            return Hello(
                identity=self._entries.identity, export=exporter.export(), replica_ports=others
            )

        try:
            self._store = store = Store(options.buffer_size // page_bytes, page_bytes)
            self._cleanup.callback(store.close)
            exporter = Exporter(store.descriptor, options.ucx_config(address))
        except (OSError, OverflowError) as error:
            raise SettingsError(
                f"NIXL cannot export a buffer of {options.buffer_size:,} bytes: {error}. See what "
                "it printed, and check nixl.buffer_size and any UCX_* variables."
            ) from error
        self._cleanup.callback(exporter.close)
        try:
            server = Server(address, store, greet)
        except OSError as error:
            raise SettingsError(
                f"Cannot listen on {address}: {error}. Choose another nixl.port or nixl.host."
            ) from error
        self._cleanup.callback(server.close)
        self._handshake["address"] = str(address._replace(port=server.port))
        self._handshake["exporter"] = exporter.export().process

    def _start_consumer(self, config: Config) -> None:
        # Imported here, since a producer's own process has no use for the library.
        from bedplate_nixl.agent import Agent
        from bedplate_nixl.peer import Peer

        place, options = config.placement, self._options
        offset = place.pipeline_rank * config.settings.tensor_parallel_size + place.tensor_rank
        addresses = [
            Address(host, port + offset) for host, port in map(Address.parse, options.peers)
        ]
        # The first agent loads UCX, which no request should wait for, and which may fail.
        Agent(np.zeros(1, np.uint8), options.ucx_config(addresses[0]), is_passive=False).close()
        self._new_peer = partial(Peer, entries=self._entries, options=options)
        self._peers = {address: self._new_peer(address) for address in addresses}
        self._thread = ThreadPoolExecutor(1, "bedplate-nixl-reader")
        self._cleanup.callback(self._stop_consumer)

    def _stop_consumer(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        for peer in self._peers.values():
            peer.interrupt()
        self._thread.shutdown()
        for peer in self._peers.values():
            peer.disconnect()

    def _fetch(self, keys: list[str], indices: range) -> list[Mapping[str, Tensor]]:
        """Return the blocks of the first peer that has any. It is asked first the next time."""
        wanted, order = keys[indices.start : indices.stop][:MAX_KEYS], list(self._peers)
        for address in order:
            peer = self._peers[address]
            blocks = peer.fetch(wanted)
            for replica in (Address(address.host, port) for port in peer.replica_ports):
                if replica not in self._peers:
                    self._peers = {**self._peers, replica: self._new_peer(replica)}
                    order.append(replica)
            if blocks:
                self._peers = {address: peer, **self._peers}
                return blocks
        return []
