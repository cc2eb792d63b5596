"""How sentence-transformers makes one vector of a text, as the files beside the weights say."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bedplate.checkpoint.files import MODULE_FILE, MODULES
from bedplate.checkpoint.vector_modules import READERS, VectorModule
from bedplate.modeling.fields import LARGEST_COUNT, Fields, read_json, read_json_value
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
    unpooled_tokens: int = 0
    """How many tokens at the start are the prompt's, where pooling leaves those out."""
    modules: tuple[VectorModule, ...] = ()
    """What is done to the pooled vector, in order."""
    max_tokens: int | None = None
    lowercases: bool = False
    prefix: str = ""
    most_features: int = LARGEST_COUNT

    def check_sizes(self, hidden_size: int) -> None:
        """Raise `ModelError` unless each module takes what the one before it gives."""
        vector = np.ones(hidden_size * len(self.modes), dtype=np.float32)
        for module in self.modules:
            vector = module(vector)


def read_recipe(folder: Path) -> Recipe:
    tokenizer = _optional(folder, "tokenizer_config.json")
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
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= READERS.keys():
        raise UnsupportedError(
            f"{MODULES} lists {', '.join(kinds) or 'nothing'}, but Bedplate implements only "
            f"Transformer, Pooling and then any of {', '.join(READERS)}. Choose another model."
        )
    paths = [module["path"] for module in modules]
    for index, path in enumerate(paths[1:], start=1):
        if not MODULE_FILE.fullmatch(f"{path}/config.json"):
            raise ModelError(
                f"{MODULES} puts a module in {path!r}. Move it to {index}_{kinds[index]}."
            )
    name = f"{paths[1]}/config.json"
    pooling = Fields(read_json(folder / name), file=name)
    modes = _read_modes(pooling)
    skips_prompt = recipe.prefix and not pooling.flag("include_prompt", True)
    return replace(
        recipe,
        modes=modes,
        unpooled_tokens=_count_prompt_tokens(recipe, folder) if skips_prompt else 0,
        modules=tuple(
            READERS[kind](folder / path) for kind, path in zip(kinds[2:], paths[2:], strict=True)
        ),
    )


def _count_prompt_tokens(recipe: Recipe, folder: Path) -> int:
    """Count the default prompt's tokens, and any special token before it."""
    from bedplate.checkpoint.tokenizer.config import TokenizerConfig
    from bedplate.checkpoint.tokenizer.loading import load_backend, lowercasing_copy

    backend, _ = load_backend(folder, TokenizerConfig(folder))
    backend.no_padding()
    encoding = (lowercasing_copy(backend) if recipe.lowercases else backend).encode(recipe.prefix)
    return len(encoding) - sum(encoding.special_tokens_mask[-1:])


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
