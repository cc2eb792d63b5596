"""The child's side: it runs a worker for the driver, and ends when the driver does."""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from loguru import logger

from bedplate.plugin import BedplateError
from bedplate.worker.collector import collecting_seldom
from bedplate.worker.phases import clean_up
from bedplate.worker.spawn.channel import Channel, Dismissed
from bedplate.worker.spawn.messages import Assignment, Call, Done, Failed, Listen, Ran
from bedplate.worker.spawn.packing import unpack
from bedplate.worker.spawn.voting import VotingPeers
from bedplate.worker.worker import Worker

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
