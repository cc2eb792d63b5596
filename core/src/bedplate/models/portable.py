"""Weights on their way out of a device, and back into one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from bedplate.plugin import ModelError, Ops, PortableWeight, UnsupportedError, Weight, WeightSpec

if TYPE_CHECKING:
    from torch import Tensor

PLAIN = "plain"
ROW_SCALED = "row-scaled"


def export_weight(ops: Ops, weight: Weight) -> PortableWeight:
    return ops.export(weight) or PortableWeight(
        scheme=PLAIN, tensors={"weight": ops.unpack(weight)}
    )


def import_weight(ops: Ops, spec: WeightSpec, portable: PortableWeight) -> Any:
    """Return it in the device's form: as it is if the device can, else packed from its values."""
    try:
        adopted = None if portable.scheme == PLAIN else ops.adopt(spec, portable)
        values = _values(spec, portable) if adopted is None else None
    except ModelError as error:
        raise ModelError(
            f"The saved weight {spec.name!r} does not fit the model. {error} "
            "Check that config.json is the one that was saved with it."
        ) from error
    return adopted if values is None else ops.pack(spec, values)


def _values(spec: WeightSpec, portable: PortableWeight) -> Tensor:
    if portable.scheme not in (PLAIN, ROW_SCALED):
        raise UnsupportedError(
            f"The weight {spec.name!r} was saved in the scheme {portable.scheme!r}, which this "
            "device does not read. Load it on the device that saved it, or use the original model."
        )
    stored = portable.tensors.get("weight")
    if stored is None or stored.shape != spec.shape:
        raise ModelError(f"It should have the shape {list(spec.shape)}.")
    if portable.scheme == PLAIN:
        return stored
    return stored * portable.tensor("scales", "float32", *spec.shape[:-1])[..., None]
