"""Runs Qwen's tower on padded patches, so that the device sees no shape but the padded one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import vision_utils


def encode_patches(
    tower: Any, patches: Tensor, height: int, width: int, *, is_padded: bool
) -> list[Tensor]:
    """`height` and `width` count tokens. Any patches beyond theirs are padding."""
    merge, count = tower.spatial_merge_size, len(patches)
    grid = torch.tensor([[1, height * merge, width * merge]])
    # What follows the image's own shape is computed on the host.
    indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
        grid,
        tower.num_grid_per_side,
        mode=tower.interpolation_mode,
        align_corners=tower.interpolation_align_corners,
        spatial_merge_size=merge,
    )
    by_patch = {
        "interp_indices": indices,
        "interp_weights": weights,
        "position_ids": vision_utils.get_vision_position_ids(grid, merge),
    }
    if is_padded:  # Even with no padding, so that a bucket has one graph.
        by_patch["is_real"] = torch.ones(len(indices), 1, dtype=torch.bool)
    padded = {
        name: functional.pad(x, (0, 0, 0, count - len(x))).to(patches.device)
        for name, x in by_patch.items()
    }
    done = tower(patches, grid_thw=grid, cu_seqlens=torch.tensor([0, count]), **padded)
    return [done.pooler_output, *getattr(done, "deepstack_features", ())]
