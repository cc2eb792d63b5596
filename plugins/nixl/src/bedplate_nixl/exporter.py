"""`Exporter`: a child process through which peers read a producer's buffer.

Without RDMA, UCX answers reads in software. It then aborts its process if a reader vanishes midway,
and serves any address that is asked for. So NIXL gets a process that holds nothing but the buffer.
"""

from __future__ import annotations

import mmap
import os
import select
import signal
import socket
import subprocess
import sys
import threading

import numpy as np

from bedplate_nixl.messages import Channel, Export

_START_WAIT_S = 60.0
_PASSED_VARIABLES = (
    *("PATH", "HOME", "TMPDIR", "LANG", "LC_", "LD_", "PYTHON", "OMP_", "OPENBLAS_"),
    *("UCX_", "NIXL_", "CUDA_", "HIP_", "ROCR_", "IBV_", "RDMAV_", "MLX4_", "MLX5_"),
)
"""How the names of the variables that the process inherits begin. Others may hold secrets."""


class Exporter:
    """Keeps a process that exports the memory of a file descriptor. Any thread may call it."""

    def __init__(self, descriptor: int, ucx_config: str) -> None:
        self._descriptor, self._ucx_config = descriptor, ucx_config
        self._lock = threading.Lock()
        self._start()

    def export(self) -> Export:
        """Return how to reach the buffer, having replaced the process if it has died."""
        with self._lock:
            if self._process.poll() is not None:
                self.close()
                self._start()
            return self._export

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._channel.close()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            inherited = self._descriptor, theirs.fileno()
            # -P, so that no file in the working directory can stand in for a module.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, inherited), self._ucx_config],
                env={k: v for k, v in os.environ.items() if k.startswith(_PASSED_VARIABLES)},
                stdin=subprocess.DEVNULL,
                stdout=2,  # UCX logs to stdout, where the program's answers go.
                pass_fds=inherited,
            )
        self._channel = Channel(ours, _START_WAIT_S)
        try:
            self._export = self._channel.receive(Export)
        except BaseException:
            self.close()
            raise


def _main(descriptor: int, link: int, ucx_config: str) -> None:
    from bedplate_nixl.agent import Agent

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A Ctrl-C is the engine's to act on.
    agent = Agent(np.frombuffer(mmap.mmap(descriptor, 0), np.uint8), ucx_config, is_passive=True)
    channel = Channel(socket.socket(fileno=link), _START_WAIT_S)
    channel.send(Export(metadata=agent.metadata(), address=agent.address, process=os.getpid()))
    waiter = select.poll()
    waiter.register(link, select.POLLIN)
    waiter.poll()  # It returns once the engine's process has ended.
    agent.close()


if __name__ == "__main__":
    _main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
