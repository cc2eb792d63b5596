"""The garbage collector's settings, for a process that is ours and will import torch."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Importing torch makes some hundred thousand objects that never die. At Python's own threshold
# the collector searches them again and again, which is a tenth of the import's time.
_ALLOCATIONS_PER_COLLECTION = 50_000


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Put it around the whole life of the process."""
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        yield
    finally:
        # Exit handlers still run, but the last collection, which takes longest, finds no work.
        gc.freeze()
