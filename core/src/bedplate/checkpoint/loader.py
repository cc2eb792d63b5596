"""Loads a checkpoint's tensors into weights on the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from bedplate.checkpoint.headers import FLOAT_DTYPES, MappedReader, StoredTensor, list_tensors
from bedplate.checkpoint.manifest import read_manifest
from bedplate.checkpoint.saved import ShardReader
from bedplate.modeling.sharding import (
    rank_in_replica,
    saved_name,
    take_shard,
    weights_of_rank,
    whole_config,
)
from bedplate.plugin import (
    Config,
    Model,
    ModelError,
    Ops,
    PortableWeight,
    Progress,
    UnsupportedError,
    Weight,
    WeightSpec,
)

Packer: TypeAlias = Callable[[WeightSpec], Any]
"""Returns a stored weight in the device's form."""

_Reader: TypeAlias = Callable[[WeightSpec], Tensor]
_TASK = "Loading weights"

PLAIN = "plain"
EQUALISED = "equalised"
COMMON_SCHEMES = (PLAIN, "row-scaled", EQUALISED)
"""The schemes of saved weights that any device can load."""


def open_checkpoint(
    folder: Path, model_class: type[Model], config: Config, ops: Ops, progress: Progress
) -> Packer:
    """Return a packer of this rank's weights, having first checked the whole checkpoint."""
    ours = [spec for spec in weights_of_rank(model_class, config) if spec.compute is None]
    is_narrowed = config.dtype == "float16" != config.model.dtype

    def balance(read: _Reader) -> _Reader | None:
        return model_class.balance_weights(read, ours, config.model) if is_narrowed else None

    if manifest := read_manifest(folder):
        names = {spec.name: saved_name(spec.name, config) for spec in ours}
        shards = ShardReader(folder, manifest, rank_in_replica(config), names.values(), progress)
        balanced = balance(lambda spec: values_of(spec, shards.read(names[spec.name])))
        if balanced and set(manifest.schemes.values()) <= set(COMMON_SCHEMES):
            return lambda spec: ops.pack(spec, balanced(spec))
        return lambda spec: import_weight(ops, spec, shards.read(names[spec.name]))
    reader = MappedReader()
    stored: dict[str, StoredTensor] = {}
    for tensor in list_tensors(folder):
        name = model_class.source_name(tensor.name, config.model.whole)
        if name is not None and stored.setdefault(name, tensor) is not tensor:
            _check_duplicate(stored[name], tensor, reader)
    whole = {spec.name: spec for spec in model_class.weight_specs(whole_config(config))}
    _check_sources(folder, whole.values(), stored)

    def read(spec: WeightSpec) -> Tensor:
        values = _assemble(whole[saved_name(spec.name, config)], stored, reader)
        return take_shard(values, spec.sharding, config).contiguous()

    final = balance(read) or read
    return lambda spec: ops.pack(spec, final(spec))


def fill_weights(weights: Mapping[str, Weight], pack: Packer, ops: Ops, progress: Progress) -> None:
    """Give each weight its data, one at a time."""
    done, total = 0, sum(math.prod(weight.spec.shape) for weight in weights.values())
    progress(_TASK, done, total)
    for weight in weights.values():
        spec = weight.spec
        weight.data = pack(spec) if spec.compute is None else ops.pack(spec, spec.compute())
        done += math.prod(spec.shape)
        progress(_TASK, done, total)


def _assemble(spec: WeightSpec, stored: Mapping[str, StoredTensor], reader: MappedReader) -> Tensor:
    """Return a whole weight's values, made from the stored tensors as its spec says."""
    parts = []
    for source in spec.sources:
        part = reader.read(stored[source.name])
        parts.append(part.T if source.transposed else part)
    if len({part.shape[1:] for part in parts}) > 1:
        parts = [part.flatten() for part in parts]
    stacked = parts[0] if len(parts) == 1 else torch.cat(parts)
    if spec.row_order is not None:
        stacked = stacked[list(spec.row_order)]
    return (spec.arrange(stacked) if spec.arrange else stacked).reshape(spec.shape)


def _check_duplicate(first: StoredTensor, second: StoredTensor, reader: MappedReader) -> None:
    """Refuse two copies of a weight that differ. Many tied models store their embedding twice."""
    _check_dtype(first)
    _check_dtype(second)
    if not torch.equal(reader.read(first), reader.read(second)):
        raise ModelError(
            f"The tensors {first} and {second} should be one weight, but they differ. If they are "
            "a separate head and embedding, set tie_word_embeddings to false in config.json."
        )


def _check_sources(
    folder: Path, specs: Iterable[WeightSpec], stored: Mapping[str, StoredTensor]
) -> None:
    """Refuse a tensor that is missing, unused, or of the wrong shape or type."""
    shapes = {source.name: source.shape for spec in specs for source in spec.sources}
    advice = "Check that config.json and the weights belong to the same model."
    unused = [tensor for name, tensor in stored.items() if name not in shapes]
    if missing := [name for name in shapes if name not in stored]:
        near = get_close_matches(missing[0], [tensor.name for tensor in unused], n=1, cutoff=0.9)
        raise ModelError(
            f"The checkpoint in {folder} lacks the tensor {missing[0]!r}{_and_more(missing)}. "
            + (f"It has {near[0]!r}, which the model's class does not list. " if near else "")
            + advice
        )
    for name, shape in shapes.items():
        _check_dtype(stored[name])
        if stored[name].shape != shape:
            raise ModelError(
                f"The tensor {stored[name]} has the shape {list(stored[name].shape)}, "
                f"but config.json implies {list(shape)}. {advice}"
            )
    if unused:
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


def export_weight(ops: Ops, weight: Weight) -> PortableWeight:
    """Return a weight as host tensors, from which `import_weight` makes it again exactly."""
    return ops.export(weight) or PortableWeight(
        scheme=PLAIN, tensors={"weight": ops.unpack(weight)}
    )


def import_weight(ops: Ops, spec: WeightSpec, portable: PortableWeight) -> Any:
    """Return a saved weight in the device's form: adopted if it can be, or else packed anew."""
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
