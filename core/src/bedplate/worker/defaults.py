"""The core's own answers, which stand wherever no plugin gives one."""

from __future__ import annotations

from collections.abc import Mapping

from bedplate.models import BUILTIN_MODELS
from bedplate.plugin import (
    Adjustment,
    Cache,
    CacheCost,
    Config,
    Device,
    Model,
    Ops,
    Runner,
    SettingsError,
    hookimpl,
)

CORE = "core"


@hookimpl(trylast=True)
def bedplate_models() -> Mapping[str, type[Model]]:
    return BUILTIN_MODELS


@hookimpl(trylast=True)
def bedplate_adjust_config(config: Config) -> list[Adjustment]:
    settings = config.settings
    tokens = settings.max_num_batched_tokens
    if not settings.enable_chunked_prefill and tokens < config.max_model_len:
        if "max_num_batched_tokens" in config.given:
            raise SettingsError(
                f"Without chunked prefill a step must hold a whole prompt, but "
                f"max_num_batched_tokens is {tokens} and max_model_len is {config.max_model_len}. "
                "Raise the first, lower the second, or enable chunked prefill."
            )
        setting, value = "max_num_batched_tokens", config.max_model_len
        reason = "without chunked prefill, a step must hold a whole prompt"
    elif settings.max_num_seqs > tokens:
        setting, value = "max_num_seqs", tokens
        reason = "every sequence in a step brings at least one token"
    else:
        return []
    return [Adjustment(setting=setting, value=value, reason=reason, by=CORE)]


@hookimpl(trylast=True)
def bedplate_ops(fallback: Ops) -> Ops:
    return fallback


@hookimpl(trylast=True)
def bedplate_wrap_graph(runner: Runner) -> Runner:
    return runner


@hookimpl(trylast=True)
def bedplate_cache_cost(config: Config) -> CacheCost:
    from bedplate.reference.cache import reference_cache_cost

    return reference_cache_cost(config)


@hookimpl(trylast=True)
def bedplate_allocate_cache(config: Config, device: Device, num_blocks: int) -> Cache:
    from bedplate.reference.cache import ReferenceCache

    return ReferenceCache(config, device.torch_device, num_blocks)
