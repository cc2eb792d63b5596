"""Taking a batch's rows apart by sequence."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from bedplate.plugin import Batch, SequenceRun


def each_run(batch: Batch, *tensors: Tensor) -> Iterator[tuple[SequenceRun, list[Tensor]]]:
    """Yield each run with its share of the tensors, as `[sequences, length, ...]`."""
    if not batch.runs:
        raise ValueError("this op needs Batch.runs, which Ops.prepare or the runner left empty")
    start = 0
    for run in batch.runs:
        end = start + len(run.query_lens) * run.length
        yield run, [torch.unflatten(x[start:end], 0, (-1, run.length)) for x in tensors]
        start = end


def padding_of(run: SequenceRun) -> Tensor:
    """Return `[sequences, length]`, true where a row is no token."""
    return torch.arange(run.length, device=run.query_lens.device) >= run.query_lens[:, None]
