"""Weights on their way out of a device, and back into one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from bedplate.plugin import ModelError, Ops, PortableWeight, UnsupportedError, Weight, WeightSpec

if TYPE_CHECKING:
    from torch import Tensor

PLAIN = "plain"
EQUALISED = "equalised"
COMMON_SCHEMES = (PLAIN, "row-scaled", EQUALISED)
"""Those that any device can load."""


def export_weight(ops: Ops, weight: Weight) -> PortableWeight:
    return ops.export(weight) or PortableWeight(
        scheme=PLAIN, tensors={"weight": ops.unpack(weight)}
    )


def import_weight(ops: Ops, spec: WeightSpec, portable: PortableWeight) -> Any:
    """Return it in the device's form: as it is if the device can, else packed from its values."""
    try:
        adopted = None if portable.scheme == PLAIN else ops.adopt(spec, portable)
        values = values_of(spec, portable) if adopted is None else None
    except ModelError as error:
        raise ModelError(
            f"The saved weight {spec.name!r} does not fit the model. {error} "
            "Check that config.json is the one that was saved with it."
        ) from error
    return adopted if values is None else ops.pack(spec, values)


def values_of(spec: WeightSpec, portable: PortableWeight) -> Tensor:
    """Return the values of a weight in one of `COMMON_SCHEMES`."""
    if portable.scheme not in COMMON_SCHEMES:
        raise UnsupportedError(
            f"The weight {spec.name!r} was saved in the scheme {portable.scheme!r}, which this "
            "device does not read. Load it on the device that saved it, or use the original model."
        )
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
