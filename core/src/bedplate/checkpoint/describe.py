"""Finds a checkpoint's model class and spec from its `config.json`, without torch."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from bedplate.checkpoint.files import NEEDS_PLUGIN, POOLING
from bedplate.checkpoint.manifest import ShardManifest, read_manifest
from bedplate.modeling.config import CLASSIFIER_SUFFIX, read_dtype, read_labels
from bedplate.modeling.fields import Fields
from bedplate.modeling.headers import FLOAT_DTYPES, have_equal_bytes
from bedplate.modeling.weights import STORED_HEAD, stored_bias
from bedplate.plugin import (
    BedplateError,
    Config,
    DType,
    Model,
    ModelError,
    ModelSpec,
    Settings,
    UnsupportedError,
)
from bedplate.plugin.experimental import Checkpoint, DescribedModel, StoredTensor

Describer: TypeAlias = Callable[
    [Mapping[str, Any], Sequence[StoredTensor] | None, bool], DescribedModel | None
]
"""Calls `bedplate_describe_model` with its first three arguments."""


def describe_model(
    checkpoint: Checkpoint, models: Mapping[str, type[Model]], describer: Describer | None = None
) -> tuple[type[Model], ModelSpec]:
    """Return the checkpoint's class and its spec. The weights may be absent.

    The class is one of `models`, unless `describer` supplies another.
    """
    try:
        return _describe(checkpoint, models, describer)
    except (ModelError, UnsupportedError) as error:
        if checkpoint.path == checkpoint.folder:
            raise
        raise type(error)(f"With the config that {checkpoint.path} gives: {error}") from error


def _describe(
    checkpoint: Checkpoint, models: Mapping[str, type[Model]], describer: Describer | None
) -> tuple[type[Model], ModelSpec]:
    fields, manifest = Fields(checkpoint.config()), read_manifest(checkpoint.folder)
    is_pooled, stated = (checkpoint.folder / POOLING).exists(), fields
    fields = _as_language_model(fields, models, ("Model",) if is_pooled else ())
    architecture = _find_architecture(fields, models)
    # A family of ours, perhaps added since, would not know the names of such saved weights.
    is_implemented = architecture is not None and not (manifest and manifest.described)
    if describer and (described := _ask(describer, checkpoint, stated, manifest, is_implemented)):
        model_class, spec = described.model_class, described.spec
        if manifest and is_implemented and model_class not in models.values():
            raise UnsupportedError(
                f"{checkpoint.path} was saved from Bedplate's own {architecture}, and only that "
                "knows its weights. Leave out the option that asks for another implementation."
            )
        if spec.task == "generate" and is_pooled:
            spec = _without_head(model_class, spec, stated)
        return model_class, spec
    if architecture is None:
        raise _unimplemented(fields, models)
    model_class = models[architecture]
    if not manifest:  # A saved config describes the checkpoint that it was copied from.
        _refuse_quantization(fields)
    if architecture in model_class.transformers_classes:
        _refuse_lookalike(fields, architecture, models)
    settled = {
        "architectures": [architecture],
        "dtype": manifest.dtype if manifest else read_dtype(fields) or _stored_dtype(checkpoint),
    }
    spec = _read_spec(model_class, {**fields.raw, **settled})
    if spec.task == "generate" and (is_pooled or fields is not stated):
        spec = _without_head(model_class, spec, stated)
    if spec.tied_embeddings:
        is_untied = (
            {"embedding", "head"} <= manifest.schemes.keys()
            if manifest
            else _has_own_head(checkpoint, model_class, spec)
        )
        spec = replace(spec, tied_embeddings=not is_untied)
    added = manifest.added_biases if manifest else _added_biases(checkpoint, model_class, spec)
    return model_class, replace(spec, added_biases=frozenset(added)) if added else spec


def _added_biases(checkpoint: Checkpoint, model_class: type[Model], spec: ModelSpec) -> list[str]:
    """Return the weights that have a bias in the checkpoint, and none in the architecture."""
    if not (stored := checkpoint.biases()):
        return []
    biases = {*stored, *(model_class.source_name(name, spec) for name in stored)}
    specs = model_class.weight_specs(Config(model=spec, settings=Settings.model_construct()))
    names = {each.name for each in specs}
    return [
        each.name
        for each in specs
        if each.role != "stack"
        and f"{each.name}_bias" not in names
        and not biases.isdisjoint([f"{each.name}_bias", *map(stored_bias, each.sources)])
    ]


def _ask(
    describer: Describer,
    checkpoint: Checkpoint,
    fields: Fields,
    manifest: ShardManifest | None,
    is_implemented: bool,
) -> DescribedModel | None:
    tensors = None if manifest else _tensors_if_there(checkpoint)
    dtype = manifest.dtype if manifest else read_dtype(fields) or _commonest_dtype(tensors or ())
    described = describer({**fields.raw, "dtype": dtype}, tensors, is_implemented)
    if described and not manifest:
        _refuse_quantization(fields)
    return described


def _tensors_if_there(checkpoint: Checkpoint) -> Sequence[StoredTensor] | None:
    try:
        return checkpoint.tensors()
    except ModelError:
        return None  # Loading explains that, unless the model has been refused by then.


def _as_language_model(fields: Fields, known: Collection[str], endings: Iterable[str]) -> Fields:
    """Name the language model that an unknown classifier, or a class of these endings, is from."""
    named = fields.texts("architectures")
    if not named or any(name in known for name in named):
        return fields
    for ending in (CLASSIFIER_SUFFIX, *endings):
        base = named[0].removesuffix(ending).removesuffix("Text") + "ForCausalLM"
        if named[0].endswith(ending) and base in known:
            return fields.changed({**fields.raw, "architectures": [base]})
    return fields


def _without_head(model_class: type[Model], spec: ModelSpec, stated: Fields) -> ModelSpec:
    labels = read_labels(stated)
    if (headless := model_class.without_head(spec, labels)) is None:
        raise UnsupportedError(
            f"This checkpoint is {'a classifier' if labels else 'an embedding model'}, and "
            f"Bedplate runs {spec.architecture} only to generate. Choose another model."
        )
    return replace(headless, architecture=(stated.texts("architectures") or [spec.architecture])[0])


def _read_spec(model_class: type[Model], raw: Mapping[str, Any]) -> ModelSpec:
    """Call the class's `read_spec`. An unexpected failure names the class, which is a plugin's."""
    culprit = f"{model_class.__module__}.{model_class.__qualname__}.read_spec"
    advice = "Check config.json, or update the plugin that supplies this class."
    try:
        spec = model_class.read_spec(raw)
    except BedplateError:
        raise
    except Exception as error:
        raise ModelError(f"{culprit} failed with {error!r}. {advice}") from error
    if not isinstance(spec, ModelSpec):
        raise ModelError(f"{culprit} returned a {type(spec).__name__}, not a ModelSpec. {advice}")
    return spec


def _find_architecture(fields: Fields, known: Collection[str]) -> str | None:
    if named := fields.texts("architectures"):
        return next((name for name in named if name in known), None)
    if "model_type" not in fields:
        raise fields.invalid("architectures", "or model_type is required")
    return _architecture_of(fields.text("model_type"), known)


def _unimplemented(fields: Fields, models: Mapping[str, type[Model]]) -> UnsupportedError:
    named = fields.texts("architectures")
    asked = f"architecture {named[0]!r}" if named else f"model_type {fields.text('model_type')!r}"
    for model_class in models.values():
        if variant := _find_architecture(fields, model_class.unsupported_variants):
            reason = model_class.unsupported_variants[variant]
            return UnsupportedError(f"Bedplate does not implement the {asked}. {reason}")
    remote = ", and never runs a model's remote code" if _needs_remote_code(fields) else ""
    return UnsupportedError(
        f"Bedplate does not implement the {asked}{remote}. Install a plugin that adds it, "
        f"or choose a model of these: {', '.join(sorted(models))}."
    )


def _architecture_of(model_type: str, architectures: Iterable[str]) -> str | None:
    """Return the architecture named after a model type: `qwen2_moe` is `Qwen2MoeForCausalLM`."""
    stem = re.escape(re.sub("[-_]", "", model_type))
    pattern = re.compile(f"{stem}(ForCausalLM|LMHeadModel|Model)", re.IGNORECASE)
    return next((name for name in architectures if pattern.fullmatch(name.replace("_", ""))), None)


def _needs_remote_code(fields: Fields) -> bool:
    auto_map = fields.section("auto_map")
    return any(key in auto_map for key in ("AutoConfig", "AutoModel", "AutoModelForCausalLM"))


def _refuse_quantization(fields: Fields) -> None:
    """Refuse a quantisation that no plugin has taken on. Its tensors may look like plain ones."""
    for key in ("quantization_config", "compression_config", "quantization"):
        if stated := fields.raw.get(key):
            method = stated.get("quant_method") if isinstance(stated, dict) else None
            raise UnsupportedError(
                f"config.json has a {key}: the checkpoint is quantised"
                f"{f' with {method}' if method else ''}, which Bedplate does not read. "
                f"Use the unquantised model. {NEEDS_PLUGIN}"
            )


def _refuse_lookalike(fields: Fields, architecture: str, models: Mapping[str, type[Model]]) -> None:
    """Refuse a config that names one of transformers' classes, but that it runs as another."""
    model_class = models[architecture]
    is_ported = fields.raw.get("model_type") in model_class.ported_model_types
    if _needs_remote_code(fields) and not is_ported:
        raise UnsupportedError(
            "config.json has an auto_map: the model brings remote code, which Bedplate never "
            f"runs. If it is a plain {architecture}, remove auto_map from a local copy."
        )
    known = (name for each in models.values() for name in each.transformers_classes)
    typed = _architecture_of(fields.text("model_type", ""), known)
    if typed and typed not in model_class.transformers_classes:
        raise fields.invalid("model_type", f"contradicts architectures ({architecture})")


def _stored_dtype(checkpoint: Checkpoint) -> DType:
    is_there = all(path.exists() for path in checkpoint.files())
    return _commonest_dtype(checkpoint.tensors() if is_there else ())


def _commonest_dtype(tensors: Iterable[StoredTensor]) -> DType:
    """Return the dtype of most of the values: norms and buffers are often kept in float32."""
    values: Counter[DType] = Counter()
    for tensor in tensors:
        if tensor.dtype in FLOAT_DTYPES:
            values[FLOAT_DTYPES[tensor.dtype]] += math.prod(tensor.shape)
    return values.most_common(1)[0][0] if values else "float32"


def _has_own_head(checkpoint: Checkpoint, model_class: type[Model], spec: ModelSpec) -> bool:
    """Whether a tied model stores a head that is not its embedding. transformers unties those."""
    try:
        stored = checkpoint.tensors()
    except ModelError:
        return False  # Loading explains that, unless a plugin has refused the model by then.
    if not any(tensor.name.endswith(STORED_HEAD) for tensor in stored):
        return False
    name = model_class.source_name(STORED_HEAD, spec)
    copies = [tensor for tensor in stored if model_class.source_name(tensor.name, spec) == name]
    return name is not None and len(copies) == 2 and not have_equal_bytes(*copies)
