"""Environment variables: vllm-gaudi's, which stand for our options, and the Gaudi software's."""

from __future__ import annotations

import os
from collections.abc import Iterator

from pydantic import TypeAdapter, ValidationError

from bedplate.plugin import Config, DeviceError, Placement, SettingsError
from bedplate_hpu.options import HpuOptions

_RESERVE = "VLLM_GRAPH_RESERVED_MEM"
_BOUNDS = ("min", "step", "max")
_AXES = {
    "PROMPT_SEQ": "prompt_query",  # Its newer name comes later, and so wins.
    "PROMPT_QUERY": "prompt_query",
    "PROMPT_CTX": "prompt_context",
    "DECODE_BS": "decode_batch",
    "DECODE_BLOCK": "decode_blocks",
}
ALIASES = {
    _RESERVE: "graph_reserve",
    "VLLM_CONTIGUOUS_PA": "contiguous",
    "VLLM_CONFIG_HIDDEN_LAYERS": "layers_per_launch",
    "VLLM_DYNAMIC_KV_QUANT": "dynamic_kv_scales",
    "VLLM_SCALE_ADJUSTMENT": "halve_fp8",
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
    own = config.options(HpuOptions)
    given = {name: getattr(own, name) for name in own.model_fields_set | {"quant_config"}}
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
    defaults = {"PT_HPU_WEIGHT_SHARING": "0"}
    if not is_lazy:
        defaults["FUSER_ENABLE_MULTI_THREADED_INVOCATIONS"] = "1"  # It compiles in parallel.
    variables |= {name: value for name, value in defaults.items() if not read_variable(name)}
    if module := _module_of(placement):
        variables["HLS_MODULE_ID"] = module
    if is_lazy and placement.world_size > 1:
        variables["PT_HPU_ENABLE_LAZY_COLLECTIVES"] = "true"
    if options.recipe_cache:
        setting = f"{options.recipe_cache},false,{options.recipe_cache_mb}"
        variables["PT_HPU_RECIPE_CACHE_CONFIG"] = setting
    return variables


def _module_of(placement: Placement) -> str | None:
    """Without a module's id, the software takes any free card, whether it is visible or not."""
    is_inherited, rank = bool(read_variable("HLS_MODULE_ID")), placement.local_rank
    if is_inherited and placement.local_world_size == 1:
        return None
    modules = read_variable("HABANA_VISIBLE_MODULES").replace(",", " ").split()
    if not modules:
        return str(rank) if is_inherited else None
    if rank >= len(modules):
        raise DeviceError(
            f"HABANA_VISIBLE_MODULES lists {len(modules)} of the {placement.local_world_size} "
            "cards that this machine's ranks need. List more, or use fewer ranks."
        )
    return modules[rank]
