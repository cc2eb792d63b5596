"""From a checkpoint's `config.json` to its model class and spec, without torch."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bedplate.builtin.models import BUILTIN_MODELS
from bedplate.checkpoint.files import CONFIG, weight_files
from bedplate.checkpoint.headers import FLOAT_DTYPES, have_equal_bytes, list_tensors
from bedplate.checkpoint.manifest import read_manifest
from bedplate.modeling.config import SPARSE_ATTENTION, read_dtype
from bedplate.modeling.fields import Fields, read_json
from bedplate.modeling.weights import STORED_HEAD
from bedplate.plugin import BedplateError, DType, Model, ModelError, ModelSpec, UnsupportedError

_SPARSE = re.compile(r"deepseek_?v(32|4)", re.IGNORECASE)
# They were published with remote code before transformers had them, and it now runs its own.
_ONCE_REMOTE = ("deepseek_v2", "deepseek_v3")


def describe_model(
    folder: Path, models: Mapping[str, type[Model]]
) -> tuple[type[Model], ModelSpec]:
    """Choose among `models`, or refuse the checkpoint. Its weights need not be there yet."""
    fields = Fields(read_json(folder / CONFIG))
    architecture = _choose_architecture(fields, models)
    model_class = models[architecture]
    _refuse_quantization(fields)
    is_builtin = model_class is BUILTIN_MODELS.get(architecture)
    # A plugin's class may well be the port of a model's remote code, or of a variant.
    if is_builtin:
        _refuse_lookalike(fields, architecture)
    manifest = read_manifest(folder)
    settled = {
        "architectures": [architecture],
        "dtype": manifest.dtype if manifest else read_dtype(fields) or _stored_dtype(folder),
    }
    spec = _read_spec(model_class, {**fields.raw, **settled})
    if is_builtin and spec.tied_embeddings:
        is_untied = (
            "embedding" in manifest.schemes
            if manifest
            else _has_own_head(folder, model_class, spec)
        )
        spec = replace(spec, tied_embeddings=not is_untied)
    return model_class, spec


def _read_spec(model_class: type[Model], raw: Mapping[str, Any]) -> ModelSpec:
    """The class may be a plugin's, so a fault in it gets its name."""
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


def _choose_architecture(fields: Fields, models: Mapping[str, type[Model]]) -> str:
    if named := fields.texts("architectures"):
        asked = f"architecture {named[0]!r}"
        found = next((name for name in named if name in models), None)
    elif "model_type" in fields:
        asked = f"model_type {fields.text('model_type')!r}"
        found = _architecture_of(fields.text("model_type"), models)
    else:
        raise fields.invalid("architectures", "or model_type is required")
    if found is None:
        if _SPARSE.search(asked):
            raise UnsupportedError(f"Bedplate does not implement the {asked}. {SPARSE_ATTENTION}")
        remote = ", and never runs a model's remote code" if _needs_remote_code(fields) else ""
        raise UnsupportedError(
            f"Bedplate does not implement the {asked}{remote}. Install a plugin that adds it, "
            f"or choose a model of these: {', '.join(sorted(models))}."
        )
    return found


def _architecture_of(model_type: str, architectures: Iterable[str]) -> str | None:
    """Match by transformers' habit of naming: `qwen2_moe` is `Qwen2MoeForCausalLM`."""
    stem = re.escape(re.sub("[-_]", "", model_type))
    pattern = re.compile(f"{stem}(ForCausalLM|LMHeadModel|Model)", re.IGNORECASE)
    return next((name for name in architectures if pattern.fullmatch(name.replace("_", ""))), None)


def _needs_remote_code(fields: Fields) -> bool:
    auto_map = fields.section("auto_map")
    return any(key in auto_map for key in ("AutoConfig", "AutoModel", "AutoModelForCausalLM"))


def _refuse_quantization(fields: Fields) -> None:
    # The second is compressed-tensors' older key, and the third is MLX's.
    for key in ("quantization_config", "compression_config", "quantization"):
        if stated := fields.raw.get(key):
            method = stated.get("quant_method") if isinstance(stated, dict) else None
            raise UnsupportedError(
                f"config.json has a {key}: the checkpoint is quantised"
                f"{f' with {method}' if method else ''}, which Bedplate does not read. "
                "Use the unquantised model."
            )


def _refuse_lookalike(fields: Fields, architecture: str) -> None:
    """Refuse a config that names a built-in architecture, but that transformers runs as another."""
    if _needs_remote_code(fields) and fields.raw.get("model_type") not in _ONCE_REMOTE:
        raise UnsupportedError(
            "config.json has an auto_map: the model brings remote code, which Bedplate never "
            f"runs. If it is a plain {architecture}, remove auto_map from a local copy."
        )
    typed = _architecture_of(fields.text("model_type", ""), BUILTIN_MODELS)
    if typed and BUILTIN_MODELS[typed] is not BUILTIN_MODELS[architecture]:
        raise fields.invalid("model_type", f"contradicts architectures ({architecture})")


def _stored_dtype(folder: Path) -> DType:
    """Return the dtype of most of the values: norms and buffers are often kept in float32."""
    if not _has_weights(folder):
        return "float32"
    values: Counter[DType] = Counter()
    for tensor in list_tensors(folder):
        if tensor.dtype in FLOAT_DTYPES:
            values[FLOAT_DTYPES[tensor.dtype]] += math.prod(tensor.shape)
    return values.most_common(1)[0][0] if values else "float32"


def _has_own_head(folder: Path, model_class: type[Model], spec: ModelSpec) -> bool:
    """Whether a tied model stores a head that is not its embedding. transformers unties those."""
    try:
        stored = list_tensors(folder)
    except ModelError:
        return False  # Loading explains that, unless a plugin has refused the model by then.
    name = model_class.source_name(STORED_HEAD, spec)
    copies = [tensor for tensor in stored if model_class.source_name(tensor.name, spec) == name]
    return len(copies) == 2 and not have_equal_bytes(*copies)


def _has_weights(folder: Path) -> bool:
    return all((folder / name).exists() for name in weight_files(folder))
