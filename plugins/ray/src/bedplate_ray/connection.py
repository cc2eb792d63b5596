"""This process's single connection to Ray, which all its engines share."""

from __future__ import annotations

import importlib
import logging
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

from bedplate.plugin import DeviceError, Logger, SettingsError
from bedplate_ray.local import LOOPBACK_ONLY, LocalCluster


class _Connection:
    """A reference-counted Ray connection. Starts a local cluster if no address is given."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._num_users = 0
        self._address: str | None = None
        self._cleanup = ExitStack()
        self._ray_was_imported_for_loopback = False
        self.is_local = False

    @contextmanager
    def using(self, address: str | None, wait_s: float) -> Iterator[None]:
        """Hold the connection open. The first user connects, and the last disconnects."""
        address = address or os.environ.get("RAY_ADDRESS") or None
        with self._lock:
            if not self._num_users:
                self._open(address, wait_s)
            elif address not in (None, self._address):
                raise SettingsError(
                    "Another engine of this process uses another Ray cluster, and Ray allows only "
                    "one. Close that engine, or leave out ray.address."
                )
            self._num_users += 1
        try:
            yield
        finally:
            with self._lock:
                self._num_users -= 1
                if not self._num_users:
                    self._cleanup.close()

    def _open(self, address: str | None, wait_s: float) -> None:
        self._address, self.is_local = address, False
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            return  # The program connected by itself, and will also disconnect.
        host = _check_reachable(address, wait_s) if address else None
        ray = self._import_ray(on_loopback=address is None or host in ("127.0.0.1", "localhost"))
        with ExitStack() as cleanup:
            if address is None:
                cluster = LocalCluster(self._variables_of_local_cluster())
                cleanup.callback(cluster.close)
                address, self.is_local = cluster.address, True
            cleanup.callback(ray.shutdown)
            try:
                ray.init(address, logging_level=logging.ERROR)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise _unreachable(address, error) from error
            self._cleanup = cleanup.pop_all()

    def _import_ray(self, *, on_loopback: bool) -> Any:
        """Import Ray. With `on_loopback`, set `LOOPBACK_ONLY` for the import, which reads it."""
        with ExitStack() as cleanup:
            if on_loopback and "ray" not in sys.modules:
                for name in LOOPBACK_ONLY.keys() - os.environ.keys():
                    os.environ[name] = LOOPBACK_ONLY[name]
                    cleanup.callback(os.environ.pop, name)
                    self._ray_was_imported_for_loopback = True
            return importlib.import_module("ray")

    def _variables_of_local_cluster(self) -> dict[str, str]:
        """Return the environment that keeps a local cluster on loopback, if this process is too.

        The cluster and this process must agree on the machine's address.
        """
        if self._ray_was_imported_for_loopback or LOOPBACK_ONLY.items() <= os.environ.items():
            return LOOPBACK_ONLY
        [(name, value)] = LOOPBACK_ONLY.items()
        Logger("ray").warning(
            "The local cluster listens on the network, as this process's Ray expects. "
            f"To keep it on loopback, set {name}={value} before Ray is imported."
        )
        return {}


def _check_reachable(address: str, wait_s: float) -> str | None:
    """Check that an address accepts connections, and return its host.

    Ray itself would keep retrying for many minutes.
    """
    if address == "auto":
        return None
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("it should be host:port, or auto")
        socket.create_connection((parts.hostname, parts.port), wait_s).close()
    except (OSError, ValueError) as error:
        raise _unreachable(address, error) from error
    return parts.hostname


def _unreachable(address: str, error: Exception) -> DeviceError:
    return DeviceError(
        f"Cannot join a Ray cluster at {address!r}: {str(error).strip().rstrip('.')}. "
        "Start one with `ray start --head`, or leave out ray.address for a local one."
    )


connection = _Connection()
