"""Memory straight from the system: resident only once touched, and given back when dropped."""

from __future__ import annotations

import contextlib
import mmap
import weakref
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from bedplate.plugin import Device, OutOfMemoryError, format_bytes

Bytes: TypeAlias = NDArray[np.uint8]

_HUGE_PAGE_BYTES = 2 << 20
_LINE_BYTES = 64
_SLAB_BYTES = 64 << 20


def map_pages(size_bytes: int, purpose: str) -> Bytes:
    """Return zeros, in huge pages where the system grants them."""
    try:
        mapping = mmap.mmap(-1, size_bytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise OutOfMemoryError(
            f"The system refused {format_bytes(size_bytes)} for {purpose}: {error.strerror}. "
            "Lower kv_cache_memory_bytes or max_num_batched_tokens, or raise `ulimit -v`."
        ) from error
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(mapping, np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE_BYTES
    return whole[start : start + size_bytes]


def discard_pages(pages: Bytes, start_bytes: int) -> None:
    """Give the system back what follows `start_bytes` in a result of `map_pages`."""
    # Whole huge pages only, since the system would in time fill a split one again.
    _advise(pages, "MADV_DONTNEED", start_bytes + -start_bytes % _HUGE_PAGE_BYTES)


def shrink_end_pages(pages: Bytes, last_bytes: int) -> None:
    """Give a result of `map_pages` small pages in its first huge one, and in its `last_bytes`."""
    start_bytes = len(pages) - last_bytes
    _advise(pages, "MADV_NOHUGEPAGE", 0, _HUGE_PAGE_BYTES)
    _advise(pages, "MADV_NOHUGEPAGE", start_bytes - start_bytes % mmap.PAGESIZE)


def _advise(pages: Bytes, advice: str, start_bytes: int, *length: int) -> None:
    whole = pages.base
    assert isinstance(whole, np.ndarray)
    assert isinstance(whole.base, memoryview)
    mapping = whole.base.obj
    assert isinstance(mapping, mmap.mmap)
    if (start := pages.ctypes.data - whole.ctypes.data + start_bytes) < len(mapping):
        # Locked memory stays, and not every system has huge pages.
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(getattr(mmap, advice), start, *length)


class Slabs:
    """Packs weights end to end, so that small ones share huge pages.

    A slab lasts as long as a weight in it does.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._slab: weakref.ref[Bytes] | None = None
        self._start = self._end = 0

    def take(self, size_bytes: int) -> Bytes:
        slab = self._slab() if self._slab else None
        if slab is None or self._start + size_bytes > self._end:
            slab = self._add_slab(max(size_bytes, _SLAB_BYTES))
        taken = slab[self._start : self._start + size_bytes]
        self._start += size_bytes + -size_bytes % _LINE_BYTES
        return taken

    def _add_slab(self, size_bytes: int) -> Bytes:
        # The system would grant it, and then kill the process without a word.
        if size_bytes > (memory := self._device.memory()).free_bytes:
            raise OutOfMemoryError(
                f"The weights do not fit: {format_bytes(memory.free_bytes)} of "
                f"{format_bytes(memory.total_bytes)} is free, with more to load. "
                "Free some memory, or use a smaller model or dtype."
            )
        pages = map_pages(size_bytes, "the weights")
        slab = pages.base  # what every view keeps alive
        assert isinstance(slab, np.ndarray)
        self._slab = weakref.ref(slab)
        self._start = pages.ctypes.data - slab.ctypes.data
        self._end = self._start + size_bytes
        return slab
