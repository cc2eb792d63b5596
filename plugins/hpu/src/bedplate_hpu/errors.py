"""Putting the SDK's failures in words that say what to do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from bedplate.plugin import OutOfMemoryError

SMALLER_STEPS = "Lower max_num_batched_tokens, max_num_seqs or max_model_len."
MORE_RESERVE = "Raise hpu.graph_reserve, or lower memory_utilization."
# For a tensor, and for a graph's scratch memory.
_OUT_OF_MEMORY = ("Allocation failed for size::", "workspace Allocation of size ::")


@contextmanager
def explaining_memory(task: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not any(text in str(error) for text in _OUT_OF_MEMORY):
            raise
        raise OutOfMemoryError(f"The Gaudi card ran out of memory {task}. {remedy}") from error
