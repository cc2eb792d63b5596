"""Loads a checkpoint's tensors into weights on the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, TypeAlias

import torch
from torch import Tensor

from bedplate.checkpoint.assembly import assemble, values_of
from bedplate.checkpoint.manifest import read_manifest
from bedplate.checkpoint.portable import (
    COMMON_SCHEMES,
    import_weight,
    parse_quantized,
    portable_values,
)
from bedplate.checkpoint.saved import ShardReader
from bedplate.modeling.headers import FLOAT_DTYPES
from bedplate.modeling.sharding import rank_in_replica, saved_name, weights_of_rank, whole_config
from bedplate.plugin import (
    Config,
    Model,
    ModelError,
    Ops,
    PortableWeight,
    Progress,
    QuantizedWeight,
    UnsupportedError,
    Weight,
    WeightSource,
    WeightSpec,
    format_bytes,
)
from bedplate.plugin.experimental import Checkpoint, StoredTensor

Packer: TypeAlias = Callable[[WeightSpec], Any]
"""Returns a stored weight in the device's form."""

_Reader: TypeAlias = Callable[[WeightSpec], Tensor | QuantizedWeight | PortableWeight]
_TASK = "Loading weights"
_INTEGER_DTYPES = ("I32", "I64", "BOOL")


class Loader:
    """A `Packer` of this rank's weights. Creating it checks the whole checkpoint."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model_class: type[Model],
        config: Config,
        ops: Ops,
        progress: Progress,
        schemes: Collection[str] = (),
    ) -> None:
        """`schemes` are those of the device's `Capabilities`."""
        self._config, self._ops = config, ops
        offers = (x for x in (checkpoint.scheme, QuantizedWeight.SCHEME) if x in schemes)
        self._scheme = next(offers, None)
        """The name under which the device takes quantised weights, if it does."""
        self._decoded: dict[str, tuple[int, int]] = {}
        """For each quantised weight that did not stay so: its stored bytes, and its values."""
        ours = [spec for spec in weights_of_rank(model_class, config) if spec.compute is None]
        self._read: _Reader
        if manifest := read_manifest(checkpoint.folder):
            names = [saved_name(spec.name, config) for spec in ours]
            shards = ShardReader(
                checkpoint.folder, manifest, rank_in_replica(config), names, progress
            )
            self._read = lambda spec: shards.read(saved_name(spec.name, config))
            is_quantized = QuantizedWeight.SCHEME in manifest.schemes.values()
            is_decodable = set(manifest.schemes.values()) <= set(COMMON_SCHEMES)
        elif checkpoint.tensor_parallel_size:
            if checkpoint.scheme not in schemes:
                raise UnsupportedError(
                    f"{checkpoint.path} is in the scheme {checkpoint.scheme!r}, which device "
                    f"{config.settings.device!r} cannot decode. Use the checkpoint that it was "
                    "made from, or the device that it was made for."
                )
            named = [replace(spec, name=saved_name(spec.name, config)) for spec in ours]
            readers = checkpoint.read_shard(config, named)
            self._read = lambda spec: readers[saved_name(spec.name, config)]()
            is_quantized, is_decodable = True, False
        else:
            tensors = checkpoint.tensors()
            self._read = _open_sources(checkpoint, tensors, model_class, config)
            is_quantized, is_decodable = any(tensor.is_decoded for tensor in tensors), True
        # Balancing changes values, so it is only for weights that are packed anew.
        is_kept = is_quantized and self._scheme and not config.settings.quantization
        if config.dtype == "float16" != config.model.dtype and is_decodable and not is_kept:
            read = self._read
            balanced = model_class.balance_weights(
                lambda spec: self._values(spec, read(spec)), ours, config.model
            )
            self._read = balanced or read

    def __call__(self, spec: WeightSpec) -> Any:
        stored = self._read(spec)
        if isinstance(stored, PortableWeight):
            if stored.scheme != QuantizedWeight.SCHEME:
                return import_weight(self._ops, spec, stored)
            stored = parse_quantized(spec, stored)
        if isinstance(stored, QuantizedWeight) and self._scheme and self._may_keep(stored):
            adopted = self._ops.adopt(spec, replace(stored.to_portable(), scheme=self._scheme))
            if adopted is not None:
                return adopted
        return self._ops.pack(spec, self._values(spec, stored))

    def read_values(self, spec: WeightSpec) -> Tensor:
        return self._values(spec, self._read(spec))

    def describe(self) -> Mapping[str, str]:
        """Say which of the quantised weights so far did not stay as they were stored."""
        if not self._decoded:
            return {}
        config = self._config
        stored_bytes, num_values = map(sum, zip(*self._decoded.values(), strict=True))
        if form := config.settings.quantization:
            why = "the setting `quantization` rounds them a second time"
        elif self._scheme:
            form, why = config.dtype, f"they have no packed form, such as {min(self._decoded)}"
        else:
            form, why = config.dtype, f"the device {config.settings.device} takes no such scheme"
        return {
            "dequantised": f"{len(self._decoded)} weights, from {format_bytes(stored_bytes)} to "
            f"{num_values:,} values in {form}: {why}"
        }

    def _may_keep(self, weight: QuantizedWeight) -> bool:
        """Whether to offer the device a weight as it is stored. The user's settings come first."""
        is_retyped = weight.is_plain and "dtype" in self._config.given
        return self._config.settings.quantization in (None, self._scheme) and not is_retyped

    def _values(
        self, spec: WeightSpec, stored: Tensor | QuantizedWeight | PortableWeight
    ) -> Tensor:
        if isinstance(stored, PortableWeight):
            return portable_values(spec, stored)
        if isinstance(stored, QuantizedWeight) and not stored.is_plain:
            stored_bytes = sum(x.nbytes for x in stored.to_portable().tensors.values())
            self._decoded[spec.name] = stored_bytes, math.prod(spec.shape)
        return values_of(stored, spec.shape)


def _open_sources(
    checkpoint: Checkpoint,
    tensors: Sequence[StoredTensor],
    model_class: type[Model],
    config: Config,
) -> Callable[[WeightSpec], Tensor | QuantizedWeight]:
    """Return a reader of this rank's shares of the weights, once every tensor has its place."""
    whole = {spec.name: spec for spec in model_class.weight_specs(whole_config(config))}
    only_weights = whole.keys() - {x.name for spec in whole.values() for x in spec.sources}
    stored: dict[str, StoredTensor] = {}
    for tensor in tensors:
        name: str | None = tensor.name
        if not tensor.is_weight:
            name = model_class.source_name(tensor.name, config.model.whole)
        if (tensor.is_weight or name in only_weights) and (spec := whole.get(name or "")):
            source = WeightSource(name=spec.name, shape=spec.shape)
            whole[spec.name] = replace(spec, sources=(source,), row_order=None, arrange=None)
        if name is not None and stored.setdefault(name, tensor) is not tensor:
            _check_duplicate(stored[name], tensor)
    _check_sources(checkpoint, whole.values(), stored)

    def read(spec: WeightSpec) -> Tensor | QuantizedWeight:
        of_model = whole[saved_name(spec.name, config)]
        sources = tuple(_as_read(each, stored[each.name]) for each in of_model.sources)
        values = [stored[source.name].read() for source in sources]
        return assemble(replace(of_model, sources=sources), spec.sharding, values, config)

    return read


def _as_read(source: WeightSource, tensor: StoredTensor) -> WeightSource:
    if not tensor.is_transposed:
        return source
    *counts, rows, columns = source.shape
    return replace(source, shape=(*counts, columns, rows), transposed=not source.transposed)


def fill_weights(weights: Mapping[str, Weight], pack: Packer, ops: Ops, progress: Progress) -> None:
    """Give each weight its data, one at a time."""
    done, total = 0, sum(math.prod(weight.spec.shape) for weight in weights.values())
    progress(_TASK, done, total)
    for weight in weights.values():
        spec = weight.spec
        weight.data = pack(spec) if spec.compute is None else ops.pack(spec, spec.compute())
        done += math.prod(spec.shape)
        progress(_TASK, done, total)


def _check_duplicate(first: StoredTensor, second: StoredTensor) -> None:
    """Refuse two copies of a weight that differ. Many tied models store their embedding twice."""
    _check_dtype(first)
    _check_dtype(second)
    if not torch.equal(*(values_of(each.read(), each.shape) for each in (first, second))):
        raise ModelError(
            f"The tensors {first} and {second} should be one weight, but they differ. If they are "
            "a separate head and embedding, set tie_word_embeddings to false in config.json."
        )


def _check_sources(
    checkpoint: Checkpoint, specs: Collection[WeightSpec], stored: Mapping[str, StoredTensor]
) -> None:
    """Refuse a tensor that is missing, unused, or of the wrong shape or type."""
    shapes = {source.name: source.shape for spec in specs for source in spec.sources}
    is_one_file = checkpoint.path != checkpoint.folder
    config = "its metadata" if is_one_file else "config.json"
    advice = f"Check that {config} and the weights belong to the same model."
    unused = [x for name, x in stored.items() if name not in shapes and not x.is_optional]
    if missing := [name for name in shapes if name not in stored]:
        near = get_close_matches(missing[0], [tensor.name for tensor in unused], n=1, cutoff=0.9)
        raise ModelError(
            f"The checkpoint in {checkpoint.path} lacks the tensor {missing[0]!r}"
            f"{_and_more(missing)}. "
            + (f"It has {near[0]!r}, which the model's class does not list. " if near else "")
            + advice
        )
    of_any_type = {x.name for spec in specs if spec.role == "tensor" for x in spec.sources}
    for name, shape in shapes.items():
        if name not in of_any_type or stored[name].dtype not in _INTEGER_DTYPES:
            _check_dtype(stored[name])
        if stored[name].shape != shape:
            raise ModelError(
                f"The tensor {stored[name]} has the shape {list(stored[name].shape)}, "
                f"but {config} implies {list(shape)}. {advice}"
            )
    if unused:
        raise ModelError(
            f"The model has no use for the tensor {unused[0]}{_and_more(unused)}. {advice}"
        )


def _check_dtype(tensor: StoredTensor) -> None:
    if tensor.dtype not in FLOAT_DTYPES and not tensor.is_decoded:
        raise ModelError(
            f"The tensor {tensor} has the type {tensor.dtype}. "
            "Use a checkpoint in bfloat16, float16 or float32."
        )


def _and_more(culprits: Sequence[object]) -> str:
    return f" and {len(culprits) - 1} more" if len(culprits) > 1 else ""
