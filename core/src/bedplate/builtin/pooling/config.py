"""Reads sentence-transformers' configuration, which lies in files beside the weights."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bedplate.builtin.pooling.modules import READERS, pool
from bedplate.modeling import Fields, read_json, read_json_value
from bedplate.plugin import EncoderAttentionSpec, ModelError, ModelSpec, UnsupportedError
from bedplate.plugin.experimental import PoolingConfig

MODULES = "modules.json"
_GENERAL = "config_sentence_transformers.json"
_TEXT = "sentence_bert_config.json"
# Only folders with such names are downloaded and saved. Module 0 is the model itself.
_MODULE_FOLDER = re.compile(r"[1-9]\d*_\w+", re.ASCII)
_REASON = "sentence-transformers gives this model no more"
# Of the tokenizer's arguments, these leave a text's tokens as they are, or only limit their number.
_KNOWN_ARGUMENTS = {"max_length", "padding", "pad_to_multiple_of", "return_tensors"}
# The pooling modes by their flags in older files, in the order in which their vectors are joined.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def read_pooling(folder: Path, hidden_size: int) -> PoolingConfig:
    """Return the folder's pooling. Without `modules.json`, that is the mean of the states."""
    if not (folder / MODULES).exists():
        max_tokens = _read_max_tokens(folder)
        return PoolingConfig(pool=pool, max_tokens=max_tokens, max_tokens_reason=_REASON)

    text, general = _optional(folder, _TEXT), _optional(folder, _GENERAL)
    prefix, named_prefixes = _read_prompts(general)
    (_, pooling_path), *later = _list_modules(folder)
    name = f"{pooling_path}/config.json"
    pooling = Fields(read_json(folder / name), file=name)
    pool_all = partial(
        pool,
        modes=_read_modes(pooling),
        modules=[READERS[kind](folder / path) for kind, path in later],
        size=general.count("truncate_dim") if "truncate_dim" in general else None,
    )
    # A trial run shows whether each module takes the size that the one before it gives.
    pool_all(np.ones((1, hidden_size), np.float32), 0)
    return PoolingConfig(
        pool=pool_all,
        prefix=prefix,
        named_prefixes=named_prefixes,
        pools_prefix=pooling.flag("include_prompt", True),
        normalises=bool(later) and later[-1][0] == "Normalize",
        lowercases=text.flag("do_lower_case", False),
        max_tokens=_read_stated_length(text) or _read_max_tokens(folder),
        max_tokens_reason=_REASON,
    )


def read_classifier(folder: Path, model: ModelSpec) -> PoolingConfig:
    """Return where a classifier's logits are: at an encoder's first token, or a decoder's last."""
    config, general = _optional(folder, "config.json"), _optional(folder, _GENERAL)
    is_encoder = isinstance(model.layers[0], EncoderAttentionSpec)
    text = _optional(folder, _TEXT) if (folder / MODULES).exists() else Fields({})
    padding = config.raw.get("pad_token_id")
    return PoolingConfig(
        pool=partial(pool, modes=("cls" if is_encoder else "lasttoken",)),
        prefix=_read_prompts(general)[0],
        max_tokens=_read_stated_length(text) or _read_max_tokens(folder),
        max_tokens_reason="its tokenizer allows no more",
        is_multi_label=config.text("problem_type", "") == "multi_label_classification",
        scores_are_logits=_scores_are_logits(config, general, len(model.labels)),
        padding_token=padding if type(padding) is int and not is_encoder else None,
    )


def _scores_are_logits(config: Fields, general: Fields, num_labels: int) -> bool:
    """Read a reranker's activation, from wherever its release of sentence-transformers kept it."""
    places = (
        (general, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    )
    for fields, key in places:
        if name := fields.text(key, "").rpartition(".")[2]:
            if num_labels == 1 and name not in ("Identity", "Sigmoid"):
                advice = "Name torch.nn.Identity there, and apply the function to the scores."
                raise fields.unsupported(key, advice)
            return name == "Identity"
    return False


def _read_prompts(general: Fields) -> tuple[str, dict[str, str]]:
    """Return the default prompt, and all the prompts by their names."""
    section, default = general.section("prompts"), general.text("default_prompt_name", "")
    prompts = {name: section.text(name, "") for name in section.raw}
    if default and default not in prompts:
        raise general.invalid("default_prompt_name", f"must be one of its prompts, {[*prompts]}")
    return prompts[default] if default else "", prompts


def _read_stated_length(text: Fields) -> int | None:
    """Return the module's limit on tokens. Refuse any other change to how it prepares a text."""
    if "message" in (modalities := text.section("modality_config")):
        advice = "It would put each text in the chat template. Choose another model."
        raise modalities.unsupported("message", advice)
    length = text.count("max_seq_length") if "max_seq_length" in text else None
    for kind in ("text", "common"):
        arguments = text.section("processing_kwargs").section(kind)
        for key, value in arguments.raw.items():
            is_usual = key in ("truncation", "add_special_tokens") and value is True
            if key not in _KNOWN_ARGUMENTS and not is_usual:
                raise arguments.unsupported(key)
        if "max_length" in arguments:
            length = arguments.count("max_length")
    return length


def _read_max_tokens(folder: Path) -> int | None:
    stated = _optional(folder, "tokenizer_config.json").raw.get("model_max_length")
    return stated if type(stated) is int and stated > 0 else None


def _list_modules(folder: Path) -> list[tuple[str, str]]:
    """Return the class and the folder of each module after the model itself."""
    modules = read_json_value(folder / MODULES)
    if not isinstance(modules, list) or not all(map(_is_module, modules)):
        raise ModelError(f"{folder / MODULES} must list each module's type and path. Correct it.")
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= READERS.keys():
        raise UnsupportedError(
            f"{MODULES} lists {', '.join(kinds) or 'nothing'}, but Bedplate implements only "
            f"Transformer, Pooling and then any of {', '.join(READERS)}. Choose another model."
        )
    paths = [module["path"] for module in modules]
    for index, path in enumerate(paths[1:], start=1):
        if not _MODULE_FOLDER.fullmatch(path):
            raise ModelError(
                f"{MODULES} puts a module in {path!r}. Move it to {index}_{kinds[index]}."
            )
    return list(zip(kinds, paths, strict=True))[1:]


def _is_module(module: Any) -> bool:
    return isinstance(module, dict) and all(type(module.get(k)) is str for k in ("type", "path"))


def _read_modes(pooling: Fields) -> tuple[str, ...]:
    if "pooling_mode" not in pooling:
        flagged = (mode for key, mode in _MODES.items() if pooling.flag(key, False))
        return tuple(flagged) or ("mean",)
    named = pooling.raw["pooling_mode"]
    modes = [named] if isinstance(named, str) else pooling.texts("pooling_mode")
    if not modes or not set(modes).issubset(_MODES.values()):
        raise pooling.unsupported("pooling_mode", f"It has: {', '.join(_MODES.values())}.")
    return tuple(modes)


def _optional(folder: Path, name: str) -> Fields:
    return Fields(read_json(folder / name) if (folder / name).exists() else {}, file=name)
