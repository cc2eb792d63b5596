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
        counts = {int(count) for count in self.gather(torch.tensor([float(output_rows)]))}
        require(len(counts) == 1, f"The ranks' outputs differ in size: {sorted(counts)} rows.")

    def gather(self, x: Tensor) -> list[Tensor]:
        if self.tp_size * self.dp_size == 1:
            return [x]
        on_chip = x.to(active_chip().simulated.name)
        parts = [torch.empty_like(on_chip) for _ in range(self.tp_size * self.dp_size)]
        dist.all_gather(parts, on_chip)
        return [part.cpu() for part in parts]


@dataclass(frozen=True)
class Links:
    """The collectives of one pass, in which every rank's tensors are padded to one length."""

    ranks: Ranks
    padded_rows: int

    def sum(self, x: Tensor) -> Tensor:
        """Over this replica's ranks."""
        rank, size = self.ranks.rank, self.ranks.tp_size
        if size == 1:
            return x
        first = rank - rank % size
        return _total(self.ranks.gather(self._pad(x))[first : first + size])[: len(x)]

    def join_replicas(self, x: Tensor) -> Tensor:
        """Return every replica's rows, padded and end to end."""
        return torch.cat(self._of_replicas(self._pad(x)))

    def sum_replicas(self, joined: Tensor) -> Tensor:
        """Return this replica's rows of the sum of what each made of the joined rows."""
        replica = self.ranks.rank // self.ranks.tp_size
        return _total(self._of_replicas(joined)).chunk(self.ranks.dp_size)[replica]

    def _of_replicas(self, x: Tensor) -> list[Tensor]:
        size = self.ranks.tp_size
        return self.ranks.gather(x)[self.ranks.rank % size :: size]

    def _pad(self, x: Tensor) -> Tensor:
        return torch.cat([x, x.new_zeros(self.padded_rows - len(x), x.shape[1])])


def _total(parts: list[Tensor]) -> Tensor:
    return torch.stack(parts).float().sum(0).to(parts[0].dtype)
