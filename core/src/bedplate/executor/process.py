"""A child process on this machine, and the executor that makes one for each rank."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe

from bedplate.plugin import Progress
from bedplate.plugin.experimental import Executor, Spawn, WorkerProcess
from bedplate.worker.ranks import LOOPBACK

_POLL_S = 0.2
_EXIT_S = 2.0

# multiprocessing would run the caller's script again, and a fork can hang a vendor's SDK.
_BOOTSTRAP = """
import json, sys
sys.path[:], *arguments = json.loads(sys.argv.pop())
from bedplate.executor.child import main
main(*arguments)
"""


class ChildProcess(WorkerProcess):
    """A worker process on this machine.

    Create it on a thread that outlives it: Linux kills the child when that thread ends.
    """

    address = LOOPBACK

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            arguments = [list(map(str, sys.path)), theirs.fileno(), os.getpid()]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(arguments)],
                env={**os.environ, **variables},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # SDKs print, and the caller's stdout is for its own results.
                start_new_session=True,  # Ctrl-C is for the driver to act on.
            )
        self.pid, self.machine = self._process.pid, socket.gethostname()
        self._killed, self._sending = threading.Lock(), threading.Lock()

    def send(self, message: bytes) -> None:
        with self._sending, suppress(OSError):
            self._connection.send_bytes(message)

    def receive(self) -> bytes:
        with suppress(EOFError, OSError):
            while True:
                # A process that the child forked may be holding the connection open.
                has_exited = self._process.poll() is not None
                if self._connection.poll(0 if has_exited else _POLL_S):
                    return self._connection.recv_bytes()
                if has_exited:
                    break
        self.end(_EXIT_S)
        with self._sending:
            self._connection.close()
        raise EOFError(_explain(self._process.returncode))

    def end(self, grace_s: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s)
        # The process group has whatever the child started. Kill it once: its id may be reused.
        if self._killed.acquire(blocking=False):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()


class LocalExecutor(Executor):
    """The executor `mp`, which puts every rank on this machine."""

    def start(self, count: int, spawn: Spawn, progress: Progress) -> Sequence[WorkerProcess]:
        return [spawn({}) for _ in range(count)]


def _explain(status: int) -> str:
    how = f"exited with status {status}"
    advice = "Any message of its own is on stderr."
    if status < 0:
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
    if status == -signal.SIGKILL:
        advice = "The system does that when it runs out of memory; see its log."
    return f"{how}. {advice}"
