"""What the vendor's calls ask of each tensor. Only here, before a launch, is its format known."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from bedplate_ascend.simulator.formats import Format, get_npu_format
from bedplate_testing.simulation import require

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)

Shape = Sequence[int | None]
"""None stands for any size."""


def expect(
    name: str,
    tensor: Tensor,
    dtypes: torch.dtype | Sequence[torch.dtype],
    shape: Shape | None = None,
    *,
    stored: Format = Format.ND,
    contiguous: bool = False,
) -> None:
    require(tensor.device.type == "npu", f"{name} must be on the NPU, not on {tensor.device}.")
    _expect_type(name, tensor, dtypes, shape)
    found = get_npu_format(tensor)
    require(found == stored, f"{name} must be in format {stored.name}, not {found.name}.")
    require(tensor.is_contiguous() or not contiguous, f"{name} must be contiguous.")


def expect_host_lengths(name: str, tensor: Tensor, count: int | None = None) -> list[int]:
    """Return lengths that ATB reads on the host, to plan the kernel."""
    require(tensor.is_cpu, f"{name} must be on the CPU: its hostData is null.")
    _expect_type(name, tensor, torch.int32, [count])
    lengths: list[int] = tensor.tolist()
    require(min(lengths, default=0) > 0, f"{name} must be positive, but is {lengths}.")
    return lengths


def _expect_type(
    name: str, tensor: Tensor, dtypes: torch.dtype | Sequence[torch.dtype], shape: Shape | None
) -> None:
    allowed = [dtypes] if isinstance(dtypes, torch.dtype) else dtypes
    if tensor.dtype not in allowed:
        raise RuntimeError(f"{name} must be {' or '.join(map(str, allowed))}, not {tensor.dtype}.")
    if shape is not None and (
        tensor.ndim != len(shape)
        or any(size not in (None, found) for size, found in zip(shape, tensor.shape, strict=True))
    ):
        wanted = ", ".join("*" if size is None else str(size) for size in shape)
        raise RuntimeError(f"{name} must have shape [{wanted}], not {list(tensor.shape)}.")
