"""`Store`: the entries that one of a producer's ranks offers, in a buffer of fixed size."""

from __future__ import annotations

import mmap
import os
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterable, Sequence
from itertools import count

import numpy as np
from numpy.typing import NDArray

from bedplate_nixl.messages import Place


class Store:
    """Entries in pages of shared memory. The least recently saved are evicted first.

    A reader pins nothing, so one that dies or stalls leaks nothing. It calls `find` again after its
    read instead. That may come from any thread, and all else from the worker's.
    """

    def __init__(self, num_pages: int, page_bytes: int) -> None:
        self.descriptor = os.memfd_create("bedplate-nixl")
        try:
            os.ftruncate(self.descriptor, num_pages * page_bytes)
            self._memory = mmap.mmap(self.descriptor, 0)
        except BaseException:
            os.close(self.descriptor)
            raise
        self._page_bytes = page_bytes
        self._free = list(reversed(range(num_pages)))
        self._places: OrderedDict[str, Place] = OrderedDict()
        self._serials = count()
        self._lock = threading.Lock()

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def find(self, keys: Iterable[str]) -> list[Place]:
        """Return the places of these entries, up to the first that is missing."""
        places = []
        with self._lock:
            for key in keys:
                if (place := self._places.get(key)) is None:
                    break
                places.append(place)
        return places

    def touch(self, keys: Sequence[str]) -> None:
        """Mark a prompt as the latest. Its end is useless without its start, so it goes first."""
        with self._lock:
            for key in reversed(keys):
                if key in self._places:
                    self._places.move_to_end(key)

    def add(self, key: str, content: NDArray[np.uint8], kept: Collection[str]) -> bool:
        """Add an entry, unless it would fit only by evicting one of those that are `kept`."""
        starts = range(0, len(content), self._page_bytes)
        with self._lock:
            while len(self._free) < len(starts):
                if (oldest := next(iter(self._places), None)) is None or oldest in kept:
                    return False
                self._free += self._places.pop(oldest).pages
        pages = [self._free.pop() for _ in starts]
        for page, start in zip(pages, starts, strict=True):
            piece, offset = content[start : start + self._page_bytes], page * self._page_bytes
            self._memory[offset : offset + len(piece)] = piece.data
        with self._lock:
            self._places[key] = Place(pages=pages, serial=next(self._serials))
        return True

    def close(self) -> None:
        self._memory.close()
        os.close(self.descriptor)
