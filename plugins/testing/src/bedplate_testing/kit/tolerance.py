"""How far a result may lie from the reference."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from bedplate.plugin import Config
from bedplate_testing.kit.verdict import CheckError


class Tolerance(NamedTuple):
    """Bounds on errors. A value's error is a share of its size plus its row's root mean square."""

    op: float
    """On the largest error of one op."""
    logits: float
    """On the largest error of a model."""
    typical: float
    """On the root mean square of a model's errors."""
    gain: float
    """On how much larger or smaller the values are on the whole. Fair rounding averages out."""


# A 16-bit type gets 4 times its epsilon for one op, and 16 times for a model. float32 gets more
# than that, since a fast exponential or another order of summing is fair.
TOLERANCES = {
    "float32": Tolerance(op=1e-4, logits=1e-3, typical=1e-4, gain=1e-4),
    "float16": Tolerance(op=2**-8, logits=2**-6, typical=2**-9, gain=2**-12),
    "bfloat16": Tolerance(op=2**-5, logits=2**-3, typical=2**-6, gain=2**-9),
}
COARSE = Tolerance(op=2**-4, logits=2**-2, typical=2**-5, gain=2**-6)
"""Where activations or the cache may have 8 bits. The reference then has the device's weights."""

FP8_ACTIVATIONS = Tolerance(op=2**-2, logits=2**-1, typical=2**-3, gain=2**-6)
"""For quantization=fp8, whose activations may have only three bits of mantissa."""

WEIGHT_ERRORS = {"int8": 0.02, "fp8": 0.05}
"""The most that quantising may change a weight, as a share of its norm."""
COARSEST_WEIGHT_ERROR = 0.2

# Fewer values than this do not average out.
_FEWEST_FOR_GAIN = 4096


def tolerance_for(config: Config) -> Tolerance:
    """The least precise of the weights, the cache and the quantisation decides."""
    if config.settings.quantization == "fp8":
        return FP8_ACTIVATIONS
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
    errors = _errors(actual, wanted)
    if errors.max() > bound:
        worst = tuple(int(i) for i in torch.unravel_index(errors.argmax(), errors.shape))
        raise CheckError(
            f"{expected}, within {bound:.3g}.",
            f"{int((errors > bound).sum())} of {errors.numel()} values are further off. "
            f"At {list(worst)} it is {actual[worst]:.6g}, not {wanted[worst]:.6g}: "
            f"an error of {errors[worst]:.2g}.",
            where,
        )


def require_typical(actual: Tensor, wanted: Tensor, bound: float, expected: str) -> None:
    """Catch a small fault in every value, which the bound on the largest error lets through."""
    if (typical := float(_errors(actual, wanted).square().mean().sqrt())) > bound:
        raise CheckError(
            f"{expected}, with a typical error within {bound:.3g}.",
            f"The root mean square of the errors is {typical:.2g}.",
        )


def require_unbiased(
    actual: Tensor, wanted: Tensor, bound: float, expected: str, where: str | None = None
) -> None:
    """Catch errors that all point one way, as those of truncating do."""
    if wanted.numel() < _FEWEST_FOR_GAIN:
        return
    gain = float(((actual - wanted).double() * wanted).sum() / wanted.double().square().sum())
    if abs(gain) > bound:
        raise CheckError(
            f"{expected}, with errors that average out to within {bound:.3g}.",
            f"The values are too {'large' if gain > 0 else 'small'} by {abs(gain):.2g} of their "
            "size. Truncating in place of rounding makes them too small.",
            where,
        )


def require_same_weight(unpacked: Tensor, given: Tensor, config: Config, expected: str) -> None:
    """Require a weight to have lost no more than its format must."""
    where = "Ops.pack and Ops.unpack"
    if (quantization := config.settings.quantization) is None:
        require_close(unpacked, given, TOLERANCES[config.dtype].op, expected, where)
        return
    bound = WEIGHT_ERRORS.get(quantization, COARSEST_WEIGHT_ERROR)
    if not (error := float((unpacked - given).norm() / given.norm())) <= bound:
        happened = f"It is off by {error:.2g} of its size."
        raise CheckError(f"{expected}, within {bound:.3g} of its size.", happened, where)


def _errors(actual: Tensor, wanted: Tensor) -> Tensor:
    scale = wanted.abs() + wanted.square().mean(dim=-1, keepdim=True).sqrt()
    return ((actual - wanted).abs() / scale.clamp(min=1e-12)).nan_to_num(nan=torch.inf)
