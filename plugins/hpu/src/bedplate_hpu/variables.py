"""Environment variables: vllm-gaudi's, which stand for our options, and the Gaudi software's."""

from __future__ import annotations

import os
from collections.abc import Iterator

from pydantic import TypeAdapter, ValidationError

from bedplate.plugin import Config, Placement, SettingsError
from bedplate_hpu.options import HpuOptions

_RESERVE = "VLLM_GRAPH_RESERVED_MEM"
_BOUNDS = ("min", "step", "max")
_AXES = {
    "PROMPT_QUERY": "prompt_query",
    "PROMPT_CTX": "prompt_context",
    "DECODE_BS": "decode_batch",
    "DECODE_BLOCK": "decode_blocks",
}
ALIASES = {
    _RESERVE: "graph_reserve",
    "VLLM_CONTIGUOUS_PA": "contiguous",
    "VLLM_CONFIG_HIDDEN_LAYERS": "layers_per_launch",
    "VLLM_BUCKETING_STRATEGY": "bucketing",
    **{
        f"VLLM_{theirs}_BUCKET_{bound.upper()}": f"{ours}_{bound}"
        for theirs, ours in _AXES.items()
        for bound in _BOUNDS
    },
}


def read_variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def is_switched_on(name: str) -> bool:
    try:
        return TypeAdapter(bool).validate_python(read_variable(name) or False)
    except ValidationError:
        raise SettingsError(
            f"{name} is {read_variable(name)!r}. Set it to true or false."
        ) from None


def read_options(config: Config) -> HpuOptions:
    """Return the options, with variables in place of those that the user did not give."""
    given = config.options(HpuOptions).model_dump(exclude_unset=True)
    sources = {
        option: name
        for name, option in ALIASES.items()
        if option not in given and read_variable(name) and not _is_unreadable_reserve(name)
    }
    values: dict[str, object] = {option: read_variable(name) for option, name in sources.items()}
    if read_variable("PT_HPU_LAZY_MODE") not in ("", "0"):
        values["mode"] = "lazy"
    try:
        options = HpuOptions.model_validate(values | given)
    except ValidationError as error:
        complaint = error.errors()[0]
        option = str(complaint["loc"][0])
        raise SettingsError(
            f"{sources[option]} is {values[option]!r}, which does not suit hpu.{option}. "
            f"{complaint['msg']}."
        ) from None
    if options.contiguous is None:
        return options.model_copy(update={"contiguous": not config.settings.enable_prefix_caching})
    return options


def ignored_variables() -> Iterator[str]:
    """Say which variables are set to no effect."""
    if _is_unreadable_reserve(_RESERVE):
        yield f"{_RESERVE} is {read_variable(_RESERVE)!r}, which is no number, so it is ignored."
    for name in (f"VLLM_PROMPT_BS_BUCKET_{bound.upper()}" for bound in _BOUNDS):
        if read_variable(name) not in ("", "1"):
            yield f"{name} is ignored: a pass holds one prompt."


def _is_unreadable_reserve(name: str) -> bool:
    """vllm-gaudi goes on with the default here, so scripts that worked with it should not stop."""
    try:
        if name == _RESERVE:
            float(read_variable(name) or 0)
    except ValueError:
        return True
    return False


def bridge_environment(options: HpuOptions, placement: Placement) -> dict[str, str]:
    """Return what the Gaudi software reads when torch is imported."""
    is_lazy = options.mode == "lazy"
    variables = {"PT_HPU_LAZY_MODE": "1" if is_lazy else "0"}
    if not read_variable("PT_HPU_WEIGHT_SHARING"):
        variables["PT_HPU_WEIGHT_SHARING"] = "0"
    # Without a module's id, the software takes any free card, whether it is visible or not.
    modules = (read_variable("HABANA_VISIBLE_MODULES") or "").replace(",", " ").split()
    if placement.local_rank < len(modules) and not read_variable("HLS_MODULE_ID"):
        variables["HLS_MODULE_ID"] = modules[placement.local_rank]
    if is_lazy and placement.world_size > 1:
        variables["PT_HPU_ENABLE_LAZY_COLLECTIVES"] = "true"
    if options.recipe_cache:
        setting = f"{options.recipe_cache},false,{options.recipe_cache_mb}"
        variables["PT_HPU_RECIPE_CACHE_CONFIG"] = setting
    return variables
