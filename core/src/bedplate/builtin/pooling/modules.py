"""sentence-transformers' pooling, and the modules that follow it. They run in numpy's float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from bedplate.modeling import Fields, read_arrays, read_json
from bedplate.plugin import ModelError

if TYPE_CHECKING:
    from numpy.typing import NDArray

Floats: TypeAlias = "NDArray[np.float32]"
VectorModule: TypeAlias = Callable[[Floats], Floats]

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "SiLU": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
}
_LAYER_NORM_EPS = 1e-5
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"


def pool(
    states: Floats,
    first: int,
    *,
    modes: Sequence[str] = ("mean",),
    modules: Sequence[VectorModule] = (),
    size: int | None = None,
) -> Floats:
    """Return the first `size` features of the vector of the states from position `first` on."""
    vector = np.concatenate([_pool_by(mode, states[first:], first) for mode in modes])
    for module in modules:
        vector = module(vector)
    return vector[:size]


def _pool_by(mode: str, states: Floats, first: int) -> Floats:
    count = len(states)
    match mode:
        case "cls":
            pooled = states[0]
        case "lasttoken":
            pooled = states[-1]
        case "max":
            pooled = states.max(axis=0)
        case "weightedmean":
            weights = np.arange(first + 1, first + count + 1, dtype=np.float32)
            pooled = (states * weights[:, None]).sum(axis=0) / weights.sum()
        case _:
            pooled = states.sum(axis=0) / np.float32(count if mode == "mean" else count**0.5)
    return cast("Floats", pooled)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Dense:
    """A linear layer and its activation, with an optional residual connection."""

    name: str
    weight: Floats
    bias: Floats | None
    activation: str
    has_residual: bool
    residual_weight: Floats | None

    def __call__(self, vector: Floats) -> Floats:
        _check_size(self.name, self.weight.shape[1], vector)
        output = self.weight @ vector
        output = _ACTIVATIONS[self.activation](output if self.bias is None else output + self.bias)
        if self.has_residual:
            output += vector if self.residual_weight is None else self.residual_weight @ vector
        return np.asarray(output, dtype=np.float32)


def _read_dense(folder: Path) -> VectorModule:
    fields = _read_config(folder)
    shape = (fields.count("out_features"), fields.count("in_features"))
    path = fields.text("activation_function", "torch.nn.Tanh")
    activation = path.rpartition(".")[2]
    if not path.startswith("torch.") or activation not in _ACTIVATIONS:
        raise fields.unsupported("activation_function", f"It has: {', '.join(_ACTIVATIONS)}.")
    has_residual = fields.flag("use_residual", False)
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": shape}
    if fields.flag("bias", True):
        shapes["linear.bias"] = shape[:1]
    if has_residual and shape[0] != shape[1]:
        shapes["residual.weight"] = shape
    tensors = _read_tensors(folder, shapes)
    return _Dense(
        name=folder.name,
        weight=tensors["linear.weight"],
        bias=tensors.get("linear.bias"),
        activation=activation,
        has_residual=has_residual,
        residual_weight=tensors.get("residual.weight"),
    )


def _read_layer_norm(folder: Path) -> VectorModule:
    shape = (_read_config(folder).count("dimension"),)
    tensors = _read_tensors(folder, {"norm.weight": shape, "norm.bias": shape})
    return partial(_layer_norm, folder.name, tensors["norm.weight"], tensors["norm.bias"])


def _layer_norm(name: str, weight: Floats, bias: Floats, vector: Floats) -> Floats:
    _check_size(name, len(weight), vector)
    normed = (vector - vector.mean()) / math.sqrt(vector.var() + _LAYER_NORM_EPS)
    return np.asarray(normed * weight + bias, dtype=np.float32)


def _normalise(vector: Floats) -> Floats:
    return vector / np.float32(max(float(np.sqrt(np.square(vector).sum())), 1e-12))


def _check_size(name: str, size: int, vector: Floats) -> None:
    if len(vector) != size:
        raise ModelError(
            f"The module {name} takes {size} features, but gets {len(vector)}. "
            "Check that the modules belong to this model."
        )


def _read_config(folder: Path) -> Fields:
    fields = Fields(read_json(folder / _CONFIG), file=f"{folder.name}/{_CONFIG}")
    for key in ("module_input_name", "module_output_name"):
        if fields.text(key, "sentence_embedding") != "sentence_embedding":
            raise fields.unsupported(key)
    return fields


def _read_tensors(folder: Path, shapes: dict[str, tuple[int, ...]]) -> dict[str, Floats]:
    path = folder / _WEIGHTS
    if not path.exists():
        raise ModelError(
            f"{path} is missing, and pickled weights are never read. Load a model that you trust "
            "in sentence-transformers and call save, which writes safetensors."
        )
    stored, tensors = read_arrays(path), {}
    for name, shape in shapes.items():
        if (found := stored.get(name)) is None or found.shape != shape:
            raise ModelError(
                f"{path} lacks a float tensor {name!r} of the shape {list(shape)}. "
                f"Check that it belongs with the {_CONFIG} beside it."
            )
        tensors[name] = found
    return tensors


READERS: dict[str, Callable[[Path], VectorModule]] = {
    "Dense": _read_dense,
    "LayerNorm": _read_layer_norm,
    "Normalize": lambda folder: _normalise,
    "Dropout": lambda folder: _ACTIVATIONS["Identity"],
}
"""The function that loads a module from its folder, by the module's class."""
