"""The two servers, each in a process of its own, on loopback."""

from __future__ import annotations

import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from tempfile import TemporaryFile
from typing import NamedTuple

from bedplate.builtin.commands.workloads import Workload
from benchmarks.contenders.process import ContenderError, clean_environment
from benchmarks.engines import GGUF_TYPES
from benchmarks.models import QUANTIZATIONS
from benchmarks.peers import llama_cpp
from benchmarks.peers.store import checkpoint

Command = Sequence[object]


class Running(NamedTuple):
    """A server's port on loopback, and its process."""

    port: int
    pid: int


def bedplate_command(model: str, width: int, threads: int, kernels: str | None) -> Command:
    flags = ["--device", "cpu", "--no-enable-prefix-caching", "-o", f"cpu.threads={threads}"]
    if quantization := QUANTIZATIONS[width]:
        flags += ["--quantization", quantization]
    if kernels:
        flags += ["-o", f"cpu.kernels={kernels}"]
    return [sys.executable, "-m", "bedplate", "serve", checkpoint(model), *flags]


def llama_commands(model: str, width: int, threads: int, workload: Workload) -> dict[str, Command]:
    """Return one for each setting of flash attention, since either may be the faster."""
    # It stops a sequence that fills its share of the context, so each gets some to spare.
    context = workload.requests * (workload.prompt_tokens + workload.new_tokens + 256)
    command = [
        *(llama_cpp.server(), "--model", llama_cpp.gguf(model, GGUF_TYPES[width][0])),
        *("--threads", threads, "--parallel", workload.requests, "--ctx-size", context),
        *("--no-cache-prompt", "--cache-ram", 0, "--offline", "--no-webui"),
    ]
    return {
        f"llama-server, flash attention {state}": [*command, "--flash-attn", state]
        for state in ("on", "off")
    }


@contextmanager
def serving(command: Command) -> Iterator[Running]:
    """Yield the server, once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(arguments, env=clean_environment(), stdout=log, stderr=log) as process,
    ):
        try:
            while not _is_healthy(port):
                if process.poll() is not None:
                    log.seek(0)
                    raise ContenderError(f"{log.read()}\nThis ended: {' '.join(arguments)}")
                time.sleep(0.2)
            yield Running(port, process.pid)
        finally:
            process.kill()


def _is_healthy(port: int) -> bool:
    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except OSError:
        return False
