"""A worker's place among the ranks."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Ranks count through a stage's tensor ranks, then a replica's stages, then the replicas.

    The sizes of those three are in the settings.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    """Its index among the engine's workers on this machine: the card or NUMA node to take."""
    local_world_size: int = 1
    tensor_rank: int = 0
    """Which share of each layer it holds."""
    pipeline_rank: int = 0
    """Which stage of the layers it holds."""
    data_rank: int = 0
    """Which replica it belongs to."""
