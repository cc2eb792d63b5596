"""The driver's side: it starts the child, speaks for it, and makes sure that it ends."""

from __future__ import annotations

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import cloudpickle
from loguru import logger

from bedplate.models.sharded.parts import Shard
from bedplate.plugin import (
    Config,
    DeviceError,
    EngineError,
    MemoryReading,
    MemoryTag,
    Model,
    Progress,
    Step,
)
from bedplate.worker.launch import Launch
from bedplate.worker.plan import Plan
from bedplate.worker.spawn.messages import Call, Done, Failed, Logged, Progressed, WorkerError
from bedplate.worker.spawn.packing import pack

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_POLL_S = 0.1
_GRACE_S = 10.0
"""How long a closing engine waits for a step to finish, and then for the child to exit."""

# multiprocessing would run the caller's script again, and a fork can hang a vendor's SDK.
_BOOTSTRAP = """
import json, sys
sys.path[:], *arguments = json.loads(sys.argv.pop())
from bedplate.worker.spawn.child import main
main(*arguments)
"""


class SpawnedWorker:
    """Start it on a thread that lasts as long as it should: Linux ends the child with that."""

    _process: subprocess.Popen[bytes]

    def __init__(self, launch: Launch, is_closing: Callable[[], bool]) -> None:
        self.counters: Mapping[str, int] = {}
        self._launch = launch
        self._is_closing = is_closing
        self._fatality: BaseException | None = None

    def start(self, progress: Progress) -> Plan:
        packed = pack(self._launch)
        self._connection, theirs = Pipe()
        with theirs:
            arguments = [list(map(str, sys.path)), theirs.fileno(), os.getpid()]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(arguments)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # SDKs print, and the caller's stdout is for its own results.
                start_new_session=True,  # Ctrl-C is for the driver to act on.
            )
        return cast(Plan, self._call(pickle.dumps(packed), progress, patience_s=0))

    def run(self, step: Step) -> NDArray[np.float32]:
        return cast("NDArray[np.float32]", self._call(pickle.dumps(step)))

    def held(self) -> frozenset[MemoryTag] | None:
        return cast("frozenset[MemoryTag] | None", self._invoke("held"))

    def sleep(self, level: int) -> None:
        self._invoke("sleep", level)

    def wake(self, tags: Collection[MemoryTag], progress: Progress) -> None:
        self._invoke("wake", tags, progress=progress)

    def load(
        self, config: Config, folder: Path, model_class: type[Model], progress: Progress
    ) -> Plan:
        return cast(Plan, self._invoke("load", config, folder, model_class, progress=progress))

    def unload(self) -> None:
        self._invoke("unload")

    def memory(self) -> MemoryReading:
        return cast(MemoryReading, self._invoke("memory"))

    def save(self, folder: Path, pattern: str, max_size: int, progress: Progress) -> Shard:
        return cast(Shard, self._invoke("save", folder, pattern, max_size, progress=progress))

    def start_profile(self) -> None:
        self._invoke("start_profile")

    def stop_profile(self) -> Mapping[str, Any]:
        return cast("Mapping[str, Any]", self._invoke("stop_profile"))

    def check_alive(self) -> None:
        if self._process.poll() is not None:
            raise self._death()

    def close(self) -> None:
        if self._process.poll() is None:
            self._call(pickle.dumps(None))
        self._end(_GRACE_S)

    def _invoke(self, method: str, *arguments: object, progress: Progress | None = None) -> Any:
        call = Call(method, arguments, takes_progress=progress is not None)
        # What reports its progress is long, and can be given up.
        return self._call(cloudpickle.dumps(call), progress, 0 if progress else None)

    def _call(
        self, pickled: bytes, progress: Progress | None = None, patience_s: float | None = None
    ) -> Any:
        """Return the child's answer. It ends with any failure but that of a `Call`."""
        if self._connection.closed:
            raise self._fatality or self._death()
        cancellation: BaseException | None = None
        try:
            self._send(pickled)
            while True:
                match self._receive(_GRACE_S if patience_s is None else patience_s):
                    case Done(result, counters):
                        self.counters = counters
                        return result
                    case Failed(error, traceback, is_fatal):
                        error.__cause__ = WorkerError(traceback)
                        if is_fatal:
                            self._fatality = error
                            self._end(_GRACE_S)
                        break
                    case Progressed(task, done, total) if progress:
                        try:
                            progress(task, done, total)
                        except BaseException as reason:
                            cancellation = reason
                        self._send(pickle.dumps(cancellation is None))
                    case Logged(level, text, traceback):
                        cause = WorkerError(traceback) if traceback else None
                        logger.opt(exception=cause).log(level, "{}", text)
        except BaseException as failure:
            self._fatality = failure
            self._end(0)
            raise
        raise cancellation or error

    def _send(self, pickled: bytes) -> None:
        with suppress(ConnectionError):  # Reading says why.
            self._connection.send_bytes(pickled)

    def _receive(self, patience_s: float) -> object:
        deadline = None
        while not self._connection.poll(_POLL_S):
            # A process that the child forked may be holding the connection open.
            if self._process.poll() is not None and not self._connection.poll():
                raise self._death()
            if self._is_closing():
                deadline = deadline or time.monotonic() + patience_s
                if time.monotonic() >= deadline:
                    raise EngineError("The engine closed while its worker was busy, and ended it.")
        try:
            message = self._connection.recv_bytes()
        except (EOFError, OSError):
            raise self._death() from None
        return pickle.loads(message)

    def _end(self, grace_s: float) -> None:
        if self._connection.closed:
            return
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s)
        # The group also holds whatever the child started.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _death(self) -> DeviceError:
        self._end(_GRACE_S)
        status = self._process.returncode
        how = f"exited with status {status}"
        advice = "Any message of its own is on stderr."
        if status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        if status == -signal.SIGKILL:
            advice = "The system does that when it runs out of memory; see its log."
        device = self._launch.config.settings.device
        return DeviceError(f"The worker process of device {device!r} {how}. {advice}")
