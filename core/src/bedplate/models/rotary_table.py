"""The table of cosines and sines that `Ops.rotary` reads."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

from bedplate.models.rope_config import ORIGINAL_LEN
from bedplate.plugin import RopeSpec, WeightSpec

if TYPE_CHECKING:
    from torch import Tensor


def rotary_table_spec(rope: RopeSpec, num_positions: int) -> WeightSpec:
    return WeightSpec(
        name="rotary_table",
        role="rotary_table",
        shape=(num_positions, rope.size),
        compute=partial(_compute_table, rope, num_positions),
    )


def _compute_table(rope: RopeSpec, num_positions: int) -> Tensor:
    import torch

    # Models are trained on angles rounded to float32, so more precision here would be less right.
    pairs = torch.arange(rope.size // 2, dtype=torch.float32, device="cpu")
    positions = torch.arange(num_positions, dtype=torch.float32, device="cpu")
    angles = torch.outer(positions, _frequencies(rope, pairs))
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    return table.mul_(rope.parameters.get("attention_factor", 1))


def _frequencies(rope: RopeSpec, pairs: Tensor) -> Tensor:
    """Return radians per position. Each scaling slows some share of each pair by its factor."""
    plain: Tensor = 1 / rope.theta ** (2 * pairs / rope.size)
    slowed_share: Tensor | float
    match rope.scaling:
        case "linear":
            slowed_share = 1.0
        case "yarn":
            slowed_share = _yarn_share(rope, pairs)
        case "llama3":
            turns = plain * (rope.parameters[ORIGINAL_LEN] / math.tau)
            low, high = rope.parameters["low_freq_factor"], rope.parameters["high_freq_factor"]
            slowed_share = ((high - turns) / (high - low)).clamp(0, 1)
        case _:
            # "dynamic" too: it begins to differ past max_position_embeddings, which is the limit.
            return plain
    factor: float = rope.parameters["factor"]
    return plain / factor * slowed_share + plain * (1 - slowed_share)


def _yarn_share(rope: RopeSpec, pairs: Tensor) -> Tensor:
    def pair_that_turns(times: float) -> float:
        """Which pair goes round this many times in the original context."""
        positions_per_radian = rope.parameters[ORIGINAL_LEN] / (times * math.tau)
        return rope.size / 2 * math.log(positions_per_radian, rope.theta)

    first = pair_that_turns(rope.parameters["beta_fast"])
    last = pair_that_turns(rope.parameters["beta_slow"])
    if rope.parameters["truncate"]:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.size - 1)
    return ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
