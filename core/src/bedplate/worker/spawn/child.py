"""The child's side: it runs a worker for the driver, and ends when the driver does."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

import cloudpickle
from loguru import logger

from bedplate.plugin import BedplateError, DeviceError, EngineError, PluginError, RequestError
from bedplate.worker.phases import clean_up
from bedplate.worker.plugins import summarise
from bedplate.worker.spawn.messages import Call, Done, Failed, Logged, Progressed
from bedplate.worker.spawn.packing import unpack
from bedplate.worker.worker import Worker

if TYPE_CHECKING:
    from loguru import Message

_PR_SET_PDEATHSIG = 1
_WATCH_INTERVAL_S = 0.2


def main(descriptor: int, driver_pid: int) -> None:
    _die_with(driver_pid)
    os.set_inheritable(descriptor, False)
    channel = _Channel(Connection(descriptor))
    logger.remove()
    logger.add(channel.log, level="DEBUG", format=lambda record: "")
    logger.enable("bedplate")
    # Either means that the driver has gone, so there is nobody to tell.
    with suppress(EOFError, ConnectionError):
        try:
            _serve(channel)
        except (Exception, SystemExit) as error:
            channel.send(Failed(_portable(error), traceback.format_exc()))


def _serve(channel: _Channel) -> None:
    worker = Worker(unpack(channel.connection.recv()))
    plan = worker.start(channel.report)
    try:
        channel.send(Done(plan, worker.counters))
        while (request := channel.connection.recv()) is not None:
            if isinstance(request, Call):
                channel.send(_answer(request, worker, channel))
            else:
                channel.send(Done(worker.run(request), worker.counters))
    except BaseException:
        clean_up(worker.close)
        raise
    worker.close()
    channel.send(Done(None, worker.counters))


def _answer(call: Call, worker: Worker, channel: _Channel) -> Done | Failed:
    progress = [channel.report] if call.takes_progress else []
    try:
        result = getattr(worker, call.method)(*call.arguments, *progress)
    except BedplateError as error:
        return Failed(_portable(error), traceback.format_exc(), is_fatal=False)
    return Done(result, worker.counters)


class _Channel:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._lock = threading.Lock()  # A plugin may log from any thread.

    def send(self, message: object) -> None:
        pickled = cloudpickle.dumps(message)
        with self._lock:
            self.connection.send_bytes(pickled)

    def report(self, task: str, done: int, total: int) -> None:
        self.send(Progressed(task, done, total))
        if not self.connection.recv():
            raise EngineError("It was cancelled.")

    def log(self, message: Message) -> None:
        record = message.record
        lines = traceback.format_exception(*record["exception"]) if record["exception"] else ()
        with suppress(ConnectionError):
            self.send(Logged(record["level"].name, record["message"], "".join(lines)))


def _portable(error: BaseException) -> BedplateError:
    """Return an error of the core's own, since the driver imports neither torch nor an SDK."""
    if not isinstance(error, BedplateError):
        return DeviceError(f"{summarise(error)}.")
    if isinstance(error, PluginError):
        return PluginError(error.plugin, error.problem)
    if isinstance(error, RequestError):
        return RequestError(str(error), error.param)
    home = BedplateError.__module__
    kind: type[BedplateError] = next(k for k in type(error).__mro__ if k.__module__ == home)
    return kind(str(error))


def _die_with(driver_pid: int) -> None:
    if sys.platform == "linux":
        # The kernel can end a process that is stuck in an SDK's call, where no thread would run.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == driver_pid:
            time.sleep(_WATCH_INTERVAL_S)
        os._exit(1)

    threading.Thread(target=watch, name="bedplate-watchdog", daemon=True).start()
