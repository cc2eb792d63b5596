"""`bedplate plan`: what start-up decides for a model on this machine."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

from pydantic_core import to_jsonable_python

from bedplate import Plan
from bedplate.cli.arguments import AsJson, ModelName
from bedplate.cli.engine_flags import EngineFlags
from bedplate.cli.terminal import write_json


def plan(model: ModelName, *, as_json: AsJson = False, flags: EngineFlags) -> None:
    """Load a model, and show its device, the settings that plugins changed, and its memory."""
    # Compiling can take an hour, and the plan is how one learns that beforehand.
    flags = replace(flags, settings={"warm_up": False, **flags.settings})
    with flags.start(model) as engine:
        decided = engine.plan
    if as_json:
        write_json(to_jsonable_python(_describe(model, decided), inf_nan_mode="null", fallback=str))
    else:
        from bedplate.cli.plan_report import print_plan

        print_plan(model, decided)


def _describe(model: str, plan: Plan) -> dict[str, Any]:
    config = plan.config
    no_speed = {"seconds": None} if config.settings.simulate else {}
    return {
        "model": model,
        "architecture": config.model.architecture,
        "device": plan.device,
        "simulated": config.settings.simulate,
        "dtype": config.dtype,
        "max_model_len": plan.max_model_len,
        "sampling_defaults": dict(plan.sampling_defaults),
        "reply_format": plan.reply_format,
        "plugins": plan.plugins,
        "facts": dict(plan.facts),
        "settings": dict(config.settings),
        "adjustments": plan.adjustments,
        "budget": asdict(plan.budget) | {"cache_bytes": plan.budget.cache_bytes},
        "limits": plan.limits,
        "cache": {
            "size_bytes": plan.cache_bytes,
            "dtype": config.kv_cache_dtype,
            "num_blocks": plan.num_blocks,
            "block_size": config.settings.block_size,
            **asdict(plan.cache_cost),
        },
        "warm_ups": [asdict(warm_up) | no_speed for warm_up in plan.warm_ups],
        "phases": [asdict(phase) | no_speed for phase in plan.phases],
        "placement": config.placement,
        "ranks": [_describe(model, each) for each in plan.ranks],
    }
