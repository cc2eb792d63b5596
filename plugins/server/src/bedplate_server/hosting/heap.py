"""Makes glibc give the server's freed memory back. Other C libraries lack these calls."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress

_M_ARENA_MAX = -8


def limit_arenas() -> None:
    """Keep to one arena. Threads would get their own, which are never wholly given back."""
    if "MALLOC_ARENA_MAX" not in os.environ:
        with suppress(AttributeError):
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Give back the free pages. A device does so only in the process that it runs in."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
