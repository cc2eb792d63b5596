"""`parameters_type_map.json`, which tells the vendor's tools which saved tensors are quantised."""

from __future__ import annotations

from collections.abc import Sequence

from bedplate.plugin import SavedTensor

TYPE_MAP = "parameters_type_map.json"

_FLOAT = "FLOAT"
_INTEGERS = ("int8", "int32", "int64")


def type_map(tensors: Sequence[SavedTensor], *, is_quantised: bool) -> dict[str, str]:
    model_type = "W8A8" if is_quantised else _FLOAT
    types = {"model_quant_type": model_type, "version": "1.0.0"}
    for tensor in tensors:
        is_integer = tensor.name.endswith((".weight", ".bias")) and tensor.dtype in _INTEGERS
        types[tensor.name] = model_type if is_integer else _FLOAT
    return types
