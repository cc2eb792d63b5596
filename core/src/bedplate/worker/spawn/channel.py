"""The child's line to the driver."""

from __future__ import annotations

import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import cloudpickle

from bedplate.plugin import BedplateError, DeviceError, EngineError, PluginError, RequestError
from bedplate.worker.plugins import summarise
from bedplate.worker.spawn.messages import BEAT_INTERVAL_S, Beat, Failed, Logged, Progressed

if TYPE_CHECKING:
    from loguru import Message


class Dismissed(BaseException):
    """The driver has gone, or has finished with this process."""


class Channel:
    def __init__(self, connection: Connection) -> None:
        self.rank: int | None = None
        """None while it is the only one."""
        self._connection = connection
        self._lock = threading.Lock()  # A plugin may log from any thread.

    def become(self, rank: int) -> None:
        self.rank = rank
        threading.Thread(target=self._beat, name="bedplate-heartbeat", daemon=True).start()

    def send(self, message: object) -> None:
        pickled = cloudpickle.dumps(message)
        with self._lock, suppress(ConnectionError):  # Receiving finds that out.
            self._connection.send_bytes(pickled)

    def receive(self) -> Any:
        with suppress(EOFError, ConnectionError):
            if (message := self._connection.recv()) is not None:
                return message
        raise Dismissed

    def ask(self, message: object) -> Any:
        self.send(message)
        return self.receive().value

    def report(self, task: str, done: int, total: int) -> None:
        if not self.ask(Progressed(task, done, total)):
            raise EngineError("It was cancelled.")

    def log(self, message: Message) -> None:
        record = message.record
        lines = traceback.format_exception(*record["exception"]) if record["exception"] else ()
        self.send(Logged(record["level"].name, record["message"], "".join(lines)))

    def describe(self, error: BaseException) -> Failed:
        origin = "" if self.rank is None else f" That was on rank {self.rank}."
        return Failed(_portable(error, origin), "".join(traceback.format_exception(error)))

    def _beat(self) -> None:
        while True:
            self.send(Beat())
            time.sleep(BEAT_INTERVAL_S)


def _portable(error: BaseException, origin: str) -> BedplateError:
    """Return an error of the core's own, since the driver imports neither torch nor an SDK."""
    if not isinstance(error, BedplateError):
        return DeviceError(f"{summarise(error)}.{origin}")
    if isinstance(error, PluginError):
        return PluginError(error.plugin, error.problem + origin)
    if isinstance(error, RequestError):
        return RequestError(str(error), error.param)
    home = BedplateError.__module__
    kind: type[BedplateError] = next(k for k in type(error).__mro__ if k.__module__ == home)
    return kind(f"{error}{origin}")
