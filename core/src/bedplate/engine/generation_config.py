"""What a checkpoint says about generating: its sampling defaults and its end tokens."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loguru import logger

from bedplate.engine.tokenizer import Tokenizer
from bedplate.modeling import Fields, read_json
from bedplate.plugin import ModelError, RequestError, SamplingParams

_NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def read_sampling_defaults(folder: Path) -> dict[str, float]:
    """Return the defaults in `generation_config.json`, by their names in `SamplingParams`.

    An invalid value is left out with a warning, since requests can do without it.
    """
    path = folder / "generation_config.json"
    config = _read_optional(path)
    defaults = {}
    for name in _NAMES:
        if (value := config.get(name)) is None:
            continue
        if name == "top_p" and value == 0 and value is not False:
            value = sys.float_info.min  # transformers then keeps the likeliest token alone
        try:
            defaults[name] = getattr(SamplingParams(**{name: value}), name)
        except RequestError as error:
            logger.warning("Ignoring {} in {}. {}", name, path, error)
    # transformers is also greedy without the key, but clients of OpenAI's API expect sampling.
    do_sample = config.get("do_sample")
    if do_sample not in (None, True, False):
        shown = reprlib.repr(do_sample)
        logger.warning("Ignoring do_sample in {}. It is {}, not true or false.", path, shown)
    elif do_sample is not None and not do_sample:
        defaults["temperature"] = 0.0
    return defaults


def with_defaults(params: SamplingParams, defaults: Mapping[str, float]) -> SamplingParams:
    """Return `params` with `defaults` for the fields that it was not given."""
    missing = {name: defaults[name] for name in defaults.keys() - params.model_fields_set}
    return params.model_copy(update=missing) if missing else params


def read_end_token_ids(folder: Path, tokenizer: Tokenizer | None, vocab_size: int) -> set[int]:
    """Return every token that any of the checkpoint's files calls an end of text."""
    found = []
    for name in ("generation_config.json", "config.json"):
        content = _read_optional(folder / name)
        nested = content.get("text_config")
        value = {**(nested if isinstance(nested, dict) else {}), **content}.get("eos_token_id")
        token_ids = value if isinstance(value, list) else [] if value is None else [value]
        if any(type(token_id) is not int for token_id in token_ids):
            raise ModelError(
                f"eos_token_id in {folder / name} is {value!r}. Make it an id or a list of ids."
            )
        found += token_ids
    if tokenizer and (spelling := tokenizer.loaded.named_tokens.get("eos_token")):
        found.append(tokenizer.backend.token_to_id(spelling))
    return {token_id for token_id in found if token_id is not None and 0 <= token_id < vocab_size}


def read_suppressed_tokens(folder: Path, vocab_size: int) -> list[int]:
    """Return the tokens that the publisher bans, such as the placeholders of images."""
    name = "generation_config.json"
    token_ids = Fields(_read_optional(folder / name), file=name).indices("suppress_tokens")
    return [token_id for token_id in token_ids if 0 <= token_id < vocab_size]


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
