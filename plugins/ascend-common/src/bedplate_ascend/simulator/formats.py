"""Storage formats. A format belongs to a storage, so a view has that of its base.

A cast to FRACTAL_NZ keeps a tensor's shape and values, so only the label changes here. For caches
and masks, whose last dimension is 16, that is the real element order too.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from bedplate_ascend.simulator.chip import active_chip
from bedplate_testing.simulation import require

TILE = 16


class Format(IntEnum):
    ND = 2
    FRACTAL_NZ = 29


def get_npu_format(input: Tensor) -> Format:
    require(input.device.type == "npu", f"Expected an NPU tensor, but got one on {input.device}.")
    return getattr(input.untyped_storage(), "npu_format", Format.ND)


def empty_with_format(
    size: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    acl_format: int = 2,
) -> Tensor:
    on_chip = device is not None and torch.device(device).type == "npu"
    require(on_chip, f"empty_with_format makes NPU tensors, but the device is {device}.")
    require(acl_format in tuple(Format), f"The stand-in has no format {acl_format}.")
    if acl_format == Format.FRACTAL_NZ:
        # The real one only warns, and hands back a plain tensor that ATB refuses later.
        require(
            active_chip().allows_internal_format,
            "FRACTAL_NZ needs torch.npu.config.allow_internal_format = True.",
        )
        require(len(size) >= 2, "FRACTAL_NZ needs at least two dimensions.")
    tensor = torch.empty(tuple(size), dtype=dtype, device=device)
    storage: Any = tensor.untyped_storage()
    storage.npu_format = Format(acl_format)
    return tensor


def npu_format_cast(input: Tensor, acl_format: int) -> Tensor:
    if get_npu_format(input) == acl_format:
        return input
    cast = empty_with_format(
        input.shape, dtype=input.dtype, device=input.device, acl_format=acl_format
    )
    return cast.copy_(input)
