"""How sentence-transformers makes one vector of a text, as the files beside the weights say."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bedplate.models.fields import LARGEST_COUNT, Fields
from bedplate.models.files import read_json, read_json_value
from bedplate.models.layout import MODULES, POOLING_FILE
from bedplate.plugin import ModelError, UnsupportedError

# By their flags in older files, in the order in which their vectors are joined.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are sentence-transformers' for a model that brings no recipe."""

    modes: tuple[str, ...] = ("mean",)
    normalises: bool = False
    max_tokens: int | None = None
    lowercases: bool = False
    prefix: str = ""
    most_features: int = LARGEST_COUNT


def read_recipe(folder: Path) -> Recipe:
    tokenizer = _optional(folder, "tokenizer_config.json")
    if tokenizer.text("truncation_side", "right") != "right":
        raise tokenizer.unsupported("truncation_side")
    stated = tokenizer.raw.get("model_max_length")
    # transformers writes a huge number where there is no limit.
    usual = stated if type(stated) is int and 0 < stated < LARGEST_COUNT else LARGEST_COUNT
    if not (folder / MODULES).exists():
        return Recipe(max_tokens=usual)
    text = _optional(folder, "sentence_bert_config.json")
    general = _optional(folder, "config_sentence_transformers.json")
    prompt = general.text("default_prompt_name", "")
    recipe = Recipe(
        max_tokens=text.count("max_seq_length", usual),
        lowercases=text.flag("do_lower_case", False),
        prefix=general.section("prompts").text(prompt) if prompt else "",
        most_features=general.count("truncate_dim", LARGEST_COUNT),
    )
    return _with_modules(recipe, folder)


def _with_modules(recipe: Recipe, folder: Path) -> Recipe:
    modules = read_json_value(folder / MODULES)
    if not isinstance(modules, list) or not all(map(_is_module, modules)):
        raise ModelError(f"{folder / MODULES} must list each module's type and path. Correct it.")
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise UnsupportedError(
            f"{MODULES} lists {', '.join(kinds) or 'nothing'}, but Bedplate implements only "
            "Transformer, Pooling and then perhaps Normalize. Choose another model."
        )
    name = f"{modules[1]['path']}/config.json"
    if not POOLING_FILE.fullmatch(name):
        raise ModelError(f"{MODULES} puts the pooling in {name!r}. Move it to 1_Pooling.")
    pooling = Fields(read_json(folder / name), file=name)
    if recipe.prefix and not pooling.flag("include_prompt", True):
        raise pooling.unsupported("include_prompt")
    return replace(recipe, modes=_read_modes(pooling), normalises="Normalize" in kinds)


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
