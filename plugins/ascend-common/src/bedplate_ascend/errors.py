"""Putting the SDK's failures in words that say what to do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from bedplate.plugin import OutOfMemoryError


@contextmanager
def explaining_memory(task: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        raise OutOfMemoryError(f"The Ascend chip ran out of memory {task}. {remedy}") from error
