"""Moves weights between a device's own form and `PortableWeight`, in which they are saved."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from bedplate.plugin import (
    ModelError,
    Ops,
    PortableWeight,
    QuantizedWeight,
    UnsupportedError,
    Weight,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

PLAIN = "plain"
EQUALISED = "equalised"
COMMON_SCHEMES = (PLAIN, "row-scaled", EQUALISED, QuantizedWeight.SCHEME)
"""The schemes of saved weights that any device can load."""


def export_weight(ops: Ops, weight: Weight) -> PortableWeight:
    """Return a weight as host tensors, from which `import_weight` makes it again exactly."""
    return ops.export(weight) or PortableWeight(
        scheme=PLAIN, tensors={"weight": ops.unpack(weight)}
    )


def import_weight(ops: Ops, spec: WeightSpec, portable: PortableWeight) -> Any:
    """Return a saved weight in the device's form: adopted if it can be, or else packed anew."""
    with _blaming_config(spec):
        adopted = None if portable.scheme == PLAIN else ops.adopt(spec, portable)
    return ops.pack(spec, portable_values(spec, portable)) if adopted is None else adopted


@contextmanager
def _blaming_config(spec: WeightSpec) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(
            f"The saved weight {spec.name!r} does not fit the model. {error} "
            "Check that config.json is the one that was saved with it."
        ) from error


def parse_quantized(spec: WeightSpec, portable: PortableWeight) -> QuantizedWeight:
    with _blaming_config(spec):
        return QuantizedWeight.from_portable(portable, spec.shape)


def portable_values(spec: WeightSpec, portable: PortableWeight) -> Tensor:
    """Return the values of a weight in one of `COMMON_SCHEMES`."""
    if portable.scheme not in COMMON_SCHEMES:
        raise UnsupportedError(
            f"The weight {spec.name!r} was saved in the scheme {portable.scheme!r}, which this "
            "device does not read. Load it on the device that saved it, or use the original model."
        )
    if portable.scheme == QuantizedWeight.SCHEME:
        return parse_quantized(spec, portable).values().reshape(spec.shape)
    with _blaming_config(spec):
        stored = portable.tensors.get("weight")
        if stored is None or stored.shape != spec.shape:
            raise ModelError(f"It should have the shape {list(spec.shape)}.")
        if portable.scheme == PLAIN:
            return stored
        values = stored * portable.tensor("scales", "float32", *spec.shape[:-1])[..., None]
        if portable.scheme == EQUALISED:
            columns = portable.tensor("input_scales", "float32", *spec.shape[:-2], spec.shape[-1])
            values *= columns.unsqueeze(-2)
        return values
