"""What a consumer and a producer say to each other: lines of JSON, of bounded size.

The producer begins with a `Hello`, and then answers each `Lookup` with a `Found`. The entries
themselves go through NIXL.
"""

from __future__ import annotations

import socket
import time
from contextlib import suppress
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue, NonNegativeInt

from bedplate_nixl.options import MAX_PORT

VERSION = 1
"""The version of the messages and of an entry's layout. It is part of every key."""
MAX_KEYS = 256
MAX_PAGES = 2
"""How many pages an entry may take."""
_MAX_LINE_BYTES = 1 << 20


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class Export(Message):
    """How to reach a producer's buffer."""

    metadata: bytes
    address: NonNegativeInt
    process: int


class Hello(Message):
    """The handshake of one of a producer's ranks."""

    identity: dict[str, JsonValue]
    """`KvEntries.identity`, which includes the pipeline and tensor ranks."""
    export: Export
    replica_ports: list[Annotated[int, Field(gt=0, le=MAX_PORT)]] = Field(max_length=1024)
    """Where the same rank of each of the engine's other replicas listens."""


class Lookup(Message):
    keys: list[str] = Field(max_length=MAX_KEYS)


class Place(Message):
    """Where an entry lies in the buffer."""

    pages: list[NonNegativeInt] = Field(min_length=1, max_length=MAX_PAGES)
    serial: int
    """Never given twice, so an entry that still has it after a read did not change meanwhile."""


class Found(Message):
    places: list[Place] = Field(max_length=MAX_KEYS)
    """One for each key, up to the first that is missing."""


_MessageT = TypeVar("_MessageT", bound=Message)


class Channel:
    """Messages over a socket, whose ends take turns. Each may take `timeout_s`, if that is set."""

    def __init__(self, connection: socket.socket, timeout_s: float | None) -> None:
        self._socket, self._timeout_s = connection, timeout_s

    def send(self, message: Message) -> None:
        self._socket.settimeout(self._timeout_s)
        self._socket.sendall(message.model_dump_json().encode() + b"\n")

    def receive(self, kind: type[_MessageT]) -> _MessageT:
        """Return the next message. Raise `OSError` if none comes, or `ValueError` if it is bad."""
        line, start = bytearray(), time.monotonic()
        while not line.endswith(b"\n"):
            if self._timeout_s is not None:
                self._socket.settimeout(max(1e-6, start + self._timeout_s - time.monotonic()))
            if not (piece := self._socket.recv(1 << 16)):
                raise ConnectionError("the other end has closed")
            if len(line := line + piece) > _MAX_LINE_BYTES:
                raise ValueError(f"a message has over {_MAX_LINE_BYTES} bytes")
        return kind.model_validate_json(line)

    def interrupt(self) -> None:
        """Make another thread's `send` or `receive` fail."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
