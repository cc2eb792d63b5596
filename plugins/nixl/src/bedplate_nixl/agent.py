"""`Agent`: a NIXL agent with one registered buffer. No other module calls the library."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

import nixl
import numpy as np
from numpy.typing import NDArray

# `nixl.nixl_agent` fixes this at 0, with which an idle progress thread spins on a core.
_PROGRESS_DELAY_US = 100_000
_POLL_S = 0.0001


class Agent:
    """Lets peers read a buffer if it `is_passive`, or else reads theirs into it."""

    def __init__(self, buffer: NDArray[np.uint8], ucx_config: str, *, is_passive: bool) -> None:
        self._buffer = buffer  # It must outlive the agent.
        self.address = buffer.ctypes.data
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = is_passive, _PROGRESS_DELAY_US
        config.useListenThread = config.captureTelemetry = False
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._agent = nixl.nixlAgent(f"bedplate-{secrets.token_hex(8)}", config)
        backend = self._agent.createBackend("UCX", {"engine_config": ucx_config})
        region = nixl.nixlRegDList(nixl.DRAM_SEG, [(self.address, len(buffer), 0, "")])
        self._agent.registerMem(region, [backend])

    def metadata(self) -> bytes:
        """Return what another agent needs to reach this one's buffer."""
        return bytes(self._agent.getLocalMD())

    def connect(self, metadata: bytes) -> None:
        self._peer = self._agent.loadRemoteMD(metadata)

    def read(
        self, sources: Sequence[int], size: int, timeout_s: float, closing: threading.Event
    ) -> None:
        """Fill the buffer's start with `size` bytes from each of the peer's addresses.

        After a failure, close the agent: NIXL cannot cancel a read, so the bytes may yet arrive.
        """
        if len(sources) * size > len(self._buffer):
            raise ValueError(f"{len(sources)} pages of {size} bytes do not fit the buffer")
        targets = range(self.address, self.address + len(sources) * size, size)
        local, remote = (
            nixl.nixlXferDList(nixl.DRAM_SEG, [(start, size, 0) for start in starts])
            for starts in (targets, sources)
        )
        deadline = time.monotonic() + timeout_s
        request = self._agent.createXferReq(nixl.NIXL_READ, local, remote, self._peer, b"", [])
        try:
            status = self._agent.postXferReq(request, b"")  # A failure raises.
            while status != nixl.NIXL_SUCCESS:
                if closing.wait(_POLL_S) or time.monotonic() > deadline:
                    raise TimeoutError("a read did not end")
                status = self._agent.getXferStatus(request)
        finally:
            with suppress(Exception):  # It may refuse one that failed, which `close` then frees.
                self._agent.releaseXferReq(request)

    def close(self) -> None:
        del self._agent, self._buffer
