"""A worker process: it runs one `Worker` for the driver, and ends when the driver does."""

from __future__ import annotations

import ctypes
import gc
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

from bedplate.executor.messages import (
    HEARTBEAT_INTERVAL_S,
    Assignment,
    Call,
    CallDone,
    Failed,
    Heartbeat,
    Listen,
    Logged,
    Objection,
    Progressed,
    StepDone,
    Vote,
)
from bedplate.hooks.guard import clean_up
from bedplate.plugin import (
    BedplateError,
    Config,
    Device,
    DeviceError,
    EngineError,
    Placement,
    PluginError,
    RequestError,
    Step,
)
from bedplate.plugin.errors import summarise
from bedplate.worker.ranks import Peers, Rendezvous
from bedplate.worker.worker import Worker

if TYPE_CHECKING:
    from loguru import Message

_PR_SET_PDEATHSIG = 1
_WATCHDOG_INTERVAL_S = 0.2


def main(descriptor: int, driver_pid: int) -> None:
    """Serve the driver at the other end of the file descriptor."""
    # At the default threshold, collections are a tenth of the time that importing torch takes.
    gc.set_threshold(50_000)
    _die_with(driver_pid)
    os.set_inheritable(descriptor, False)
    channel = Channel(Connection(descriptor))
    logger.remove()
    logger.add(channel.log, level="DEBUG", format=lambda record: "")
    logger.enable("bedplate")
    with suppress(_Dismissed):
        worker = None
        try:
            worker = _create_worker(channel)
            channel.send(CallDone(worker.start(channel.report), worker.counters))
            while True:
                channel.send(_answer(channel.receive(), worker, channel))
        except (Exception, SystemExit) as error:
            channel.send(channel.failure_of(error))
            # Wait to be ended: an exit would make other ranks fail, and be taken for the cause.
            while channel.rank is not None:
                channel.receive()
            if worker:
                clean_up(worker.close)
    gc.freeze()  # The last collection, which takes longest, then finds no work.


def _create_worker(channel: Channel) -> Worker:
    message, listener = channel.receive(), None
    if isinstance(message, Listen):
        family = socket.AF_INET6 if ":" in message.address else socket.AF_INET
        listener = socket.create_server((message.address, 0), family=family)
        channel.send(CallDone(listener.getsockname()[1], {}))
        message = channel.receive()
    assert isinstance(message, Assignment)
    packed, placement, rendezvous = message
    if placement.world_size == 1:
        return Worker(packed.unpack())
    channel.set_rank(placement.rank)
    return Worker(packed.unpack(), VotingPeers(channel, placement, rendezvous, listener))


def _answer(request: Step | Call, worker: Worker, channel: Channel) -> StepDone | CallDone | Failed:
    if isinstance(request, Step):
        return StepDone(worker.run(request), worker.counters)
    progress = [channel.report] if request.takes_progress else []
    try:
        result = getattr(worker, request.method)(*request.arguments, *progress)
    except BedplateError as error:
        return channel.failure_of(error)._replace(is_fatal=False)
    return CallDone(result, worker.counters)


def _die_with(driver_pid: int) -> None:
    if sys.platform == "linux":
        # The kernel can end a process that is stuck in an SDK's call, where no thread would run.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == driver_pid:
            time.sleep(_WATCHDOG_INTERVAL_S)
        os._exit(1)

    threading.Thread(target=watch, name="bedplate-watchdog", daemon=True).start()


class _Dismissed(BaseException):
    """The driver has gone, or has finished with this process."""


class Channel:
    """The worker's connection to the driver."""

    def __init__(self, connection: Connection) -> None:
        self.rank: int | None = None
        """None unless there are several ranks."""
        self._connection = connection
        self._lock = threading.Lock()  # A plugin may log from any thread.

    def set_rank(self, rank: int) -> None:
        self.rank = rank
        threading.Thread(
            target=self._send_heartbeats, name="bedplate-heartbeat", daemon=True
        ).start()

    def send(self, message: object) -> None:
        pickled = cloudpickle.dumps(message)
        with self._lock, suppress(ConnectionError):  # The next `receive` will notice.
            self._connection.send_bytes(pickled)

    def receive(self) -> Any:
        with suppress(EOFError, ConnectionError):
            if (message := self._connection.recv()) is not None:
                return message
        raise _Dismissed

    def ask(self, message: object) -> Any:
        """Send a question, and wait for the driver's reply."""
        self.send(message)
        return self.receive().value

    def report(self, task: str, done: int, total: int) -> None:
        if not self.ask(Progressed(task, done, total)):
            raise EngineError("The call was cancelled.")

    def log(self, message: Message) -> None:
        record = message.record
        lines = traceback.format_exception(*record["exception"]) if record["exception"] else ()
        self.send(Logged(record["level"].name, record["message"], "".join(lines)))

    def failure_of(self, error: BaseException) -> Failed:
        origin = "" if self.rank is None else f" That was on rank {self.rank}."
        return Failed(_portable(error, origin), "".join(traceback.format_exception(error)))

    def _send_heartbeats(self) -> None:
        while True:
            self.send(Heartbeat())
            time.sleep(HEARTBEAT_INTERVAL_S)


def _portable(error: BaseException, origin: str) -> BedplateError:
    """Convert an error to one of the core's classes: the driver imports neither torch nor SDKs."""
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
    """Another rank has failed. Not an `Exception`, which guards would blame on this rank."""


class VotingPeers(Peers):
    """Coordinates a worker with the other ranks, through votes that the driver counts."""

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
        except _Dismissed:
            raise
        except BaseException as error:
            has_voted = isinstance(error, _Outvoted)
            if not has_voted:
                self._channel.ask(Objection(self._channel.failure_of(error)))
            if groups:
                _drop_locals(error)
                groups.leave()
            if not has_voted:  # Only now, or ranks that are stuck in a collective could not vote.
                self._channel.ask(Vote(None))
            if groups:
                groups.join()
            if has_voted:
                raise EngineError("Another rank failed.") from None
            raise


def _drop_locals(error: BaseException | None) -> None:
    """Clear an error's frames: a failed collective's would keep its group's connections open."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
