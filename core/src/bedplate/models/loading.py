"""From a checkpoint's files to weights on the device."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from bedplate.models.headers import FLOAT_DTYPES, StoredTensor, list_tensors
from bedplate.plugin import Config, Model, ModelError, Ops, Progress, Weight, WeightSpec

_TASK = "Loading weights"
_MOST_MAPPED_BYTES = 16 << 20


def load_weights(
    folder: Path, model_class: type[Model], config: Config, ops: Ops, progress: Progress
) -> dict[str, Weight]:
    """Check the whole checkpoint, then pack one weight at a time. Progress counts values."""
    specs = model_class.weight_specs(config)
    reader = _Reader()
    stored: dict[str, StoredTensor] = {}
    for tensor in list_tensors(folder):
        name = model_class.source_name(tensor.name, config.model)
        if name is not None and stored.setdefault(name, tensor) is not tensor:
            _check_duplicate(stored[name], tensor, reader)
    _check_sources(folder, specs, stored)

    weights: dict[str, Weight] = {}
    done, total = 0, sum(math.prod(spec.shape) for spec in specs)
    progress(_TASK, done, total)
    try:
        for spec in specs:
            weights[spec.name] = Weight(
                spec=spec, data=ops.pack(spec, _assemble(spec, stored, reader))
            )
            done += math.prod(spec.shape)
            progress(_TASK, done, total)
    except BaseException:
        # The traceback holds this frame, and a caller may retry while it holds the traceback.
        weights.clear()
        raise
    return weights


class _Reader:
    """Gives views of mapped files. A mapping lasts as long as the reader or a view holds it."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._file: Any = None
        self._mapped_bytes = 0

    def read(self, stored: StoredTensor) -> Tensor:
        # Pages once read count as resident until they are unmapped, so map afresh now and then.
        # Not for every tensor, since that parses the header again.
        if stored.path != self._path or self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._file = safe_open(stored.path, framework="pt")
            self._path, self._mapped_bytes = stored.path, 0
        tensor: Tensor = self._file.get_tensor(stored.name)
        self._mapped_bytes += tensor.nbytes
        return tensor


def _assemble(spec: WeightSpec, stored: Mapping[str, StoredTensor], reader: _Reader) -> Tensor:
    if spec.compute is not None:
        return spec.compute()
    parts = []
    for source in spec.sources:
        part = reader.read(stored[source.name])
        parts.append(part.T if source.transposed else part)
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).contiguous()


def _check_duplicate(first: StoredTensor, second: StoredTensor, reader: _Reader) -> None:
    """Many tied models store their embedding again as the head, which is harmless if they agree."""
    _check_dtype(first)
    _check_dtype(second)
    if not torch.equal(reader.read(first), reader.read(second)):
        raise ModelError(
            f"The tensors {first} and {second} should be one weight, but they differ. If they are "
            "a separate head and embedding, set tie_word_embeddings to false in config.json."
        )


def _check_sources(
    folder: Path, specs: Sequence[WeightSpec], stored: Mapping[str, StoredTensor]
) -> None:
    shapes = {source.name: source.shape for spec in specs for source in spec.sources}
    advice = "Check that config.json and the weights belong to the same model."
    if missing := [name for name in shapes if name not in stored]:
        raise ModelError(
            f"The checkpoint in {folder} lacks the tensor {missing[0]!r}{_and_more(missing)}. "
            + advice
        )
    for name, shape in shapes.items():
        _check_dtype(stored[name])
        if stored[name].shape != shape:
            raise ModelError(
                f"The tensor {stored[name]} has the shape {list(stored[name].shape)}, "
                f"but config.json implies {list(shape)}. {advice}"
            )
    if unused := [tensor for name, tensor in stored.items() if name not in shapes]:
        raise ModelError(
            f"The model has no use for the tensor {unused[0]}{_and_more(unused)}. {advice}"
        )


def _check_dtype(tensor: StoredTensor) -> None:
    if tensor.dtype not in FLOAT_DTYPES:
        raise ModelError(
            f"The tensor {tensor} has the type {tensor.dtype}. "
            "Use a checkpoint in bfloat16, float16 or float32."
        )


def _and_more(culprits: Sequence[object]) -> str:
    return f" and {len(culprits) - 1} more" if len(culprits) > 1 else ""
