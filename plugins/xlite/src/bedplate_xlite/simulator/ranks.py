"""Xlite's own collectives. The real one opens its own links; this borrows torch's default group."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from bedplate_ascend.simulator.chip import active_chip
from bedplate_testing.simulation import require


@dataclass(frozen=True)
class Ranks:
    rank: int
    tp_size: int
    dp_size: int

    def __post_init__(self) -> None:
        wanted = self.rank, self.tp_size * self.dp_size
        found = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        require(wanted == found, f"No peers for rank {wanted[0]} of {wanted[1]}.")

    def check_in_step(self, output_rows: int) -> None:
        """A rank that comes alone waits for ever, as it would on a chip."""
        counts = {int(count) for count in self._gather(torch.tensor([float(output_rows)]))}
        require(len(counts) == 1, f"The ranks' outputs differ in size: {sorted(counts)} rows.")

    def sum(self, x: Tensor, padded_rows: int) -> Tensor:
        """Over this replica's ranks."""
        if self.tp_size == 1:
            return x
        padded = torch.cat([x, x.new_zeros(padded_rows - len(x), x.shape[1])])
        first = self.rank - self.rank % self.tp_size
        ours = torch.stack(self._gather(padded)[first : first + self.tp_size])
        return ours.float().sum(0).to(x.dtype)[: len(x)]

    def _gather(self, x: Tensor) -> list[Tensor]:
        if self.tp_size * self.dp_size == 1:
            return [x]
        on_chip = x.to(active_chip().simulated.name)
        parts = [torch.empty_like(on_chip) for _ in range(self.tp_size * self.dp_size)]
        dist.all_gather(parts, on_chip)
        return [part.cpu() for part in parts]
