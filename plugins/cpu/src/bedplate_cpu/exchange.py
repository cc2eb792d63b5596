"""Shared memory, through which tensor ranks on one machine sum and gather rows."""

from __future__ import annotations

import mmap
import os
import secrets
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import gettempdir

import numpy as np
import torch

from bedplate.plugin import Config, Ops
from bedplate_cpu import _native

_NAME_BYTES = 16
# The driver must time out first, since only it knows which rank to blame.
_SPARE_SECONDS = 60


def open_exchange(config: Config, collectives: Ops) -> _native.Exchange | None:
    """Return the ranks' exchange, or None on all of them unless all can map one file.

    Every tensor rank must call it. The file's name is gone by the time that it returns.
    """
    rank, ranks = config.placement.tensor_rank, config.settings.tensor_parallel_size
    size = ranks * _native.EXCHANGE_RANK_BYTES

    def gather(own: bytes) -> bytes:
        row = torch.tensor([list(own)], dtype=torch.float32)
        return bytes(collectives.all_gather(row)[0].int().tolist())

    name = gather(secrets.token_bytes(_NAME_BYTES))[:_NAME_BYTES]
    folder = Path("/dev/shm" if Path("/dev/shm").is_dir() else gettempdir())
    path, mapping = folder / f"bedplate-{name.hex()}", None
    with ExitStack() as undo:
        if rank == 0:
            with suppress(OSError), open(path, "xb", opener=_open_private) as file:
                undo.callback(path.unlink, missing_ok=True)
                file.write(bytes(size))  # A sparse file would fail later, and kill the process.
        gather(b"\0")
        with suppress(OSError, ValueError), path.open("r+b") as shared:
            mapping = mmap.mmap(shared.fileno(), size)
        if not all(gather(bytes([mapping is not None]))):
            return None
    assert mapping is not None
    timeout_s = config.settings.distributed_timeout_seconds + _SPARE_SECONDS
    return _native.Exchange(np.frombuffer(mapping, np.uint8), rank, ranks, timeout_s)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
