"""A checkpoint's sampling defaults, which fill in what a request leaves out."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Mapping
from pathlib import Path

from loguru import logger

from bedplate.modeling.fields import read_json
from bedplate.plugin import RequestError, SamplingParams

_NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def read_sampling_defaults(folder: Path) -> dict[str, float]:
    """Return those of `generation_config.json`, by their names in `SamplingParams`.

    An invalid value is left out with a warning, since requests can do without it.
    """
    path = folder / "generation_config.json"
    config = read_json(path) if path.exists() else {}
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
