"""The Ray actor that runs a worker on a node, and the driver's handle to that worker."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from bedplate.plugin.experimental import Spawn, WorkerProcess

_REPLY_TIMEOUT_S = 3.0


class Relay:
    """A Ray actor that starts one worker as a child process, and relays its messages.

    A child process is free of Ray's own setup, and can be killed when it is stuck.
    """

    _process: WorkerProcess

    def locate(self, variable: str | None) -> tuple[str, str, str]:
        """Return this machine's name and address, and the cards that Ray gave the actor."""
        cards = os.environ.get(variable, "") if variable else ""
        return socket.gethostname(), ray.util.get_node_ip_address(), cards

    def start(self, spawn: Spawn, variables: Mapping[str, str]) -> int:
        # A worker dies with the thread that started it, so use one that lasts as long as the actor.
        self._parent = ThreadPoolExecutor(1)
        self._process = self._parent.submit(spawn, variables).result()
        return self._process.pid

    def send(self, message: bytes) -> None:
        self._process.send(message)

    def receive(self) -> bytes | str:
        """Return the worker's next message, or a string that says how the worker ended."""
        try:
            return self._process.receive()
        except EOFError as how:
            return str(how)

    def end(self, grace_s: float) -> None:
        self._process.end(grace_s)


class RelayedProcess(WorkerProcess):
    """The driver's handle to a worker, which it reaches through a `Relay` actor."""

    def __init__(self, actor: Any, pid: int, machine: str, address: str) -> None:
        self.pid, self.machine, self.address = pid, machine, address
        self._actor = actor
        self._has_ended = False
        self._sending, self._receiving = threading.Lock(), threading.Lock()

    def send(self, message: bytes) -> None:
        with self._sending, suppress(RayError):
            if not self._has_ended:
                ray.get(self._actor.send.remote(message))

    def receive(self) -> bytes:
        try:
            with self._receiving:
                message = "was ended." if self._has_ended else ray.get(self._actor.receive.remote())
        except RayError as error:
            reason = str(error).strip().splitlines()[-1].rstrip(".")
            raise EOFError(f"lost its Ray actor or node: {reason}. See Ray's logs.") from error
        if isinstance(message, str):
            raise EOFError(message)
        return bytes(message)

    def end(self, grace_s: float) -> None:
        """End the worker and its actor, and wait for the threads that are calling Ray.

        No thread may call Ray afterwards: once disconnected, such a call would start a new cluster.
        """
        if self._has_ended:
            return
        with suppress(RayError):
            ray.get(self._actor.end.remote(grace_s), timeout=grace_s + _REPLY_TIMEOUT_S)
        self._has_ended = True
        ray.kill(self._actor)
        for lock in (self._sending, self._receiving):
            if lock.acquire(timeout=_REPLY_TIMEOUT_S):
                lock.release()
