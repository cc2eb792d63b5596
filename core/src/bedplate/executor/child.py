"""The child's side: it runs a worker for the driver, and ends when the driver does."""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import cloudpickle
from loguru import logger

from bedplate.executor.collector import collecting_seldom
from bedplate.executor.messages import (
    BEAT_INTERVAL_S,
    Assignment,
    Beat,
    Call,
    Done,
    Failed,
    Listen,
    Logged,
    Objection,
    Progressed,
    Ran,
    Vote,
    unpack,
)
from bedplate.plugin import (
    BedplateError,
    Config,
    Device,
    DeviceError,
    EngineError,
    Placement,
    PluginError,
    RequestError,
)
from bedplate.plugin.errors import summarise
from bedplate.worker.phases import clean_up
from bedplate.worker.ranks import Peers, Rendezvous
from bedplate.worker.worker import Worker

if TYPE_CHECKING:
    from loguru import Message

_PR_SET_PDEATHSIG = 1
_WATCH_INTERVAL_S = 0.2


@collecting_seldom()
def main(descriptor: int, driver_pid: int) -> None:
    _die_with(driver_pid)
    os.set_inheritable(descriptor, False)
    channel = Channel(Connection(descriptor))
    logger.remove()
    logger.add(channel.log, level="DEBUG", format=lambda record: "")
    logger.enable("bedplate")
    with suppress(Dismissed):
        worker = None
        try:
            worker = _take_assignment(channel)
            _serve(worker, channel)
        except (Exception, SystemExit) as error:
            channel.send(channel.describe(error))
            # Its exit would make the others fail, and be mistaken for the cause.
            while channel.rank is not None:
                channel.receive()
            if worker:
                clean_up(worker.close)


def _take_assignment(channel: Channel) -> Worker:
    message, listener = channel.receive(), None
    if isinstance(message, Listen):
        family = socket.AF_INET6 if ":" in message.address else socket.AF_INET
        listener = socket.create_server((message.address, 0), family=family)
        channel.send(Done(listener.getsockname()[1], {}))
        message = channel.receive()
    assert isinstance(message, Assignment)
    packed, placement, rendezvous = message
    if placement.world_size == 1:
        return Worker(unpack(packed))
    channel.become(placement.rank)
    return Worker(unpack(packed), VotingPeers(channel, placement, rendezvous, listener))


def _serve(worker: Worker, channel: Channel) -> None:
    channel.send(Done(worker.start(channel.report), worker.counters))
    while True:
        request = channel.receive()
        if isinstance(request, Call):
            channel.send(_answer(request, worker, channel))
        else:
            channel.send(Ran(worker.run(request), worker.counters))


def _answer(call: Call, worker: Worker, channel: Channel) -> Done | Failed:
    progress = [channel.report] if call.takes_progress else []
    try:
        result = getattr(worker, call.method)(*call.arguments, *progress)
    except BedplateError as error:
        return channel.describe(error)._replace(is_fatal=False)
    return Done(result, worker.counters)


def _die_with(driver_pid: int) -> None:
    if sys.platform == "linux":
        # The kernel can end a process that is stuck in an SDK's call, where no thread would run.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == driver_pid:
            time.sleep(_WATCH_INTERVAL_S)
        os._exit(1)

    threading.Thread(target=watch, name="bedplate-watchdog", daemon=True).start()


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


class _Outvoted(BaseException):
    """It passes guards, which would take it for a fault of this rank's."""


class VotingPeers(Peers):
    def __init__(
        self,
        channel: Channel,
        placement: Placement,
        rendezvous: Rendezvous | None,
        listener: socket.socket | None,
    ) -> None:
        self.placement = placement
        self._channel = channel
        self._rendezvous = rendezvous
        self._listener = listener

    def connect(self, config: Config, device: Device) -> None:
        from bedplate.worker.groups import Groups  # It imports torch.

        if self._rendezvous:
            self.groups = Groups(config, device, self._rendezvous, self._listener)
            with self.all_or_none():
                self.groups.join()

    def agree(self, value: int = 0) -> int:
        least: int | None = self._channel.ask(Vote(value))
        if least is None:
            raise _Outvoted
        return least

    @contextmanager
    def all_or_none(self, *, computes: bool = False) -> Iterator[None]:
        groups = self.groups if computes else None
        try:
            yield
            self.agree()
        except Dismissed:
            raise
        except BaseException as error:
            has_voted = isinstance(error, _Outvoted)
            if not has_voted:
                self._channel.ask(Objection(self._channel.describe(error)))
            if groups:
                _drop_locals(error)
                groups.leave()
            if not has_voted:
                self._channel.ask(Vote(None))
            if groups:
                groups.join()
            if has_voted:
                raise EngineError("Another rank failed.") from None
            raise


def _drop_locals(error: BaseException | None) -> None:
    """A frame of a failed collective holds its group, and so keeps the connections open."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
