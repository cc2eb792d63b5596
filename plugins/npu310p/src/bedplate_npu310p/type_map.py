"""`parameters_type_map.json`, which tells the vendor's tools which saved tensors are quantised."""

from __future__ import annotations

from collections.abc import Sequence

from bedplate.plugin import SavedTensor

TYPE_MAP = "parameters_type_map.json"

_FLOAT = "FLOAT"
_TYPE_BY_COMPANION = {
    "index": "W8A8SC",
    "sparse": "W8A8S",
    "deq_scale": "W8A8",
    "scales": "W8A8_DYNAMIC",
}
"""A matrix has the type of the first of these tensors that is saved beside it."""


def type_map(tensors: Sequence[SavedTensor]) -> dict[str, str]:
    names = {tensor.name for tensor in tensors}

    def type_of(tensor: SavedTensor) -> str:
        stem, _, suffix = tensor.name.rpartition(".")
        if (suffix, tensor.dtype) != ("weight", "int8"):
            return _FLOAT
        kinds = (kind for other, kind in _TYPE_BY_COMPANION.items() if f"{stem}.{other}" in names)
        return next(kinds, _FLOAT)

    types = {tensor.name: type_of(tensor) for tensor in tensors}
    model_type = next((x for x in _TYPE_BY_COMPANION.values() if x in types.values()), _FLOAT)
    return {"model_quant_type": model_type, "version": "1.0.0", **types}
