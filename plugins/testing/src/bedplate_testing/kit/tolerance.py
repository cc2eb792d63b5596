"""How far a result may lie from the reference."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from bedplate.plugin import Config
from bedplate_testing.kit.verdict import CheckError


class Tolerance(NamedTuple):
    """Bounds on each value's error, as a share of its size plus its row's root mean square."""

    op: float
    logits: float


# A 16-bit type gets 4 times its epsilon for one op, and 16 times for a model. float32 gets more
# than that, since a fast exponential or another order of summing is fair.
TOLERANCES = {
    "float32": Tolerance(op=1e-4, logits=1e-3),
    "float16": Tolerance(op=2**-8, logits=2**-6),
    "bfloat16": Tolerance(op=2**-5, logits=2**-3),
    "int8": Tolerance(op=2**-4, logits=2**-2),
}
COARSE = Tolerance(op=2**-1, logits=1.5)
"""For any other format, such as fp8 and int4."""


def tolerance_for(config: Config) -> Tolerance:
    """The least precise of the weights, the cache and the quantisation decides."""
    formats = (config.dtype, config.kv_cache_dtype, config.settings.quantization)
    return max(TOLERANCES.get(name, COARSE) for name in formats if name)


def to_host(tensor: Tensor) -> Tensor:
    """Return a float32 copy, which outlasts the buffer that it came from."""
    return tensor.to("cpu").to(torch.float32, copy=True)


def require_close(
    actual: Tensor, wanted: Tensor, bound: float, expected: str, where: str | None = None
) -> None:
    """Both are float32 on the host. `expected` is a sentence without its end."""
    if actual.shape != wanted.shape:
        shapes = f"The shape is {list(actual.shape)}, not {list(wanted.shape)}."
        raise CheckError(f"{expected}.", shapes, where)
    if not wanted.numel():
        return
    scale = wanted.abs() + wanted.square().mean(dim=-1, keepdim=True).sqrt()
    errors = ((actual - wanted).abs() / scale.clamp(min=1e-12)).nan_to_num(nan=torch.inf)
    if errors.max() > bound:
        worst = tuple(int(i) for i in torch.unravel_index(errors.argmax(), errors.shape))
        raise CheckError(
            f"{expected}, within {bound:.3g}.",
            f"{int((errors > bound).sum())} of {errors.numel()} values are further off. "
            f"At {list(worst)} it is {actual[worst]:.6g}, not {wanted[worst]:.6g}: "
            f"an error of {errors[worst]:.2g}.",
            where,
        )
