"""What a config and a module's outline say, before the module has run."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bedplate.plugin import UnsupportedError
from bedplate_transformers.blueprint import Role
from bedplate_transformers.building import list_tensors, owner_of, tensor_at
from bedplate_transformers.experts import is_plain_mixture

_LENGTH_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_UNSTATED_LENGTH = 32768
_CODE_KEYS = ("AutoConfig", "AutoModel", "AutoModelForCausalLM")


def find_architecture(config_json: str) -> str | None:
    """Return the name of the causal model that a config describes, or None if it is another."""
    raw = json.loads(config_json)
    if (theirs := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(raw["model_type"])) is None:
        return None
    name: str = (raw.get("architectures") or [theirs])[0]
    if name.lower() != theirs.lower() and not _is_other_name(name, theirs, raw):
        return None
    if any(key in (raw.get("auto_map") or ()) for key in _CODE_KEYS):
        raise UnsupportedError(
            "config.json has an auto_map: the model brings remote code, which Bedplate never "
            f"runs. If it is transformers' own {theirs}, remove auto_map from a local copy."
        )
    return name


def _is_other_name(name: str, theirs: str, raw: Mapping[str, Any]) -> bool:
    """Whether transformers runs a checkpoint of the class `name` as its causal class `theirs`."""
    config_class = transformers.CONFIG_MAPPING[raw["model_type"]]
    if (named := getattr(transformers, name, None)) is not None:
        is_multimodal = name.endswith("ForConditionalGeneration") and "text_config" in raw
        return is_multimodal and named.config_class is config_class
    # Some model types have no class of their own, since another family's computes the same.
    is_borrowed = getattr(transformers, theirs).config_class is not config_class
    return is_borrowed and "text_config" not in raw and name.endswith("ForCausalLM")


def read_max_positions(config: Any) -> int:
    """Return the longest context in which a token's result does not depend on the text's length."""
    stated = (getattr(config, key, None) for key in _LENGTH_KEYS)
    length = next((each for each in stated if isinstance(each, int) and each > 0), _UNSTATED_LENGTH)
    for rope in _each_rope(getattr(config, "rope_parameters", None)):
        # Past this length every position gets other angles, those of cached keys too.
        if "long_factor" in rope or "long_mscale" in rope:
            length = min(length, rope.get("original_max_position_embeddings") or length)
    # Past this window a model drops keys, and breaks ties among them by the length of the text.
    return min(length, getattr(config, "keep_window_size", None) or length)


def _each_rope(parameters: object) -> Iterator[Mapping[str, Any]]:
    """Yield the model's RoPE settings, and those of each kind of layer."""
    if isinstance(parameters, Mapping):
        yield parameters
        for value in parameters.values():
            yield from _each_rope(value)


def choose_roles(module: Any) -> dict[str, Role]:
    """Return the roles of the tensors that the device could pack."""
    mixtures = [each for each in module.modules() if hasattr(each, "has_gate")]
    # transformers has one implementation for all of a model's experts.
    are_plain = all(map(is_plain_mixture, mixtures))
    roles: dict[str, Role] = {}
    for name, names in list_tensors(module).items():
        owners, tensor = [owner_of(module, each) for each in names], tensor_at(module, name)
        is_table = any(isinstance(each, nn.Embedding) for each in owners)
        is_linear = any(isinstance(each, nn.Linear) for each in owners)
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        if tensor.ndim == 3 and are_plain and owners[0] in mixtures:
            roles[name] = "stack"
        elif tensor.ndim == 3 and len(tensor) > 1 and "Experts" in type(owners[0]).__name__:
            roles[name] = "members"
        elif tensor.ndim != 2 or not name.endswith(".weight"):
            continue
        elif is_linear and (is_table or module.get_output_embeddings() in owners):
            roles[name] = "head"
        elif is_table:
            roles[name] = "embedding"
        # Rounding a router would change which experts run.
        elif is_linear and "router" not in name and not name.endswith(".gate.weight"):
            roles[name] = "linear"
    return roles
