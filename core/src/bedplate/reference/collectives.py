"""The collectives of the ranks that share each layer."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor


class TensorGroup:
    """It outlasts its process group, which is made anew after a failure."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.process_group: dist.ProcessGroup | None = None

    def all_reduce(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.process_group)
        return total

    def all_gather(self, x: Tensor) -> Tensor:
        parts = [x.new_empty(x.shape) for _ in range(self.size)]
        dist.all_gather(parts, x.contiguous(), group=self.process_group)
        return torch.cat(parts, dim=1)
