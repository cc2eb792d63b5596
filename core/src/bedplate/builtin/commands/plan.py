"""`bedplate plan`: what start-up decides for a model on this machine."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from importlib_metadata import entry_points
from pydantic_core import to_jsonable_python

from bedplate import Plan, SettingsError
from bedplate.builtin.commands.report import (
    CORE_DISTRIBUTION,
    Bar,
    Section,
    Styled,
    device_label,
    print_report,
)
from bedplate.cli import AsJson, EngineFlags, note, write_json
from bedplate.plugin import format_bytes

_MODELS = typer.Argument(
    metavar="MODEL...", help="A name on the Hugging Face hub, a folder or a file."
)
_CONFIG = typer.Option("--config", metavar="FILE", help="The file that `serve` is given.")
_MEMORY = typer.Option("--memory", metavar="SIZE", help="The budget that `serve` is given.")


def plan(
    model: Annotated[list[str] | None, _MODELS] = None,
    *,
    config: Annotated[Path | None, _CONFIG] = None,
    memory: Annotated[str | None, _MEMORY] = None,
    as_json: AsJson = False,
    flags: EngineFlags,
) -> None:
    """Load a model, and show its device, the settings that plugins changed, and its memory.

    With several models, --config or --memory, show how `serve` would divide the memory.
    """
    if not (model or config):
        raise typer.BadParameter("Give a MODEL, or --config.")
    # Compiling can take an hour, and the plan is how one learns that beforehand.
    flags = flags.with_defaults(warm_up=False)
    if model and len(model) == 1 and not (config or memory):
        _plan_one(model[0], as_json, flags)
        return
    if not (planners := list(entry_points(group="bedplate.planners", name="serve"))):
        raise SettingsError("Planning for several models needs bedplate-server. Install it.")
    division = planners[0].load()(model or [], config, memory, flags)
    if as_json:
        write_json(division)
    else:
        print_report(_division(*each) for each in division["devices"].items())
    for name, error in division["errors"].items():
        note(f"Error: {name} cannot load. {error}")
    if division["errors"]:
        raise typer.Exit(1)


def _division(device: str, division: dict[str, Any]) -> Section:
    sizes = ("weights_bytes", "activation_bytes", "cache_bytes", "total_bytes")
    rows: list[tuple[str, ...]] = [
        ("model", "tasks", "context", "weights", "activations", "KV cache", "total")
    ]
    for each in division["models"]:
        described = each["name"], ", ".join(each["tasks"]), f"{each['max_model_len']:,}"
        rows.append((*described, *(format_bytes(each[size]) for size in sizes)))
    verdict = "all fit at once" if division["all_fit"] else "they take turns"
    title = f"Device {device}, with a budget of {format_bytes(division['budget_bytes'])}: {verdict}"
    return Section(title, rows, "<<>>>>>")


def _plan_one(model: str, as_json: bool, flags: EngineFlags) -> None:
    with flags.start(model) as engine:
        decided = engine.plan
    if as_json:
        write_json(to_jsonable_python(_describe(model, decided), inf_nan_mode="null", fallback=str))
    else:
        _print_plan(model, decided)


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
        "features": sorted(config.features),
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


def _print_plan(model: str, plan: Plan) -> None:
    print_report(
        [
            _model(model, plan),
            _device(plan),
            *([_ranks(plan)] if plan.ranks else []),
            _adjustments(plan),
            _memory(plan),
            _cache(plan),
            _warm_ups(plan),
            _phases(plan),
        ]
    )


def _model(model: str, plan: Plan) -> Section:
    config, settings = plan.config, plan.config.settings
    quantised = f", quantised to {settings.quantization}" if settings.quantization else ""
    layers = f", {len(config.model.layers)} layers" if config.model.layers else ""
    rows = [
        ("architecture", config.model.architecture + layers),
        ("task", config.model.task),
        ("weights", config.dtype + quantised),
        ("context", f"{plan.max_model_len:,} tokens"),
        (
            "largest step",
            f"{settings.max_num_batched_tokens:,} tokens in {settings.max_num_seqs:,} sequences",
        ),
    ]
    if config.model.task == "generate":
        defaults = ", ".join(f"{name}={value}" for name, value in plan.sampling_defaults.items())
        rows.append(("sampling defaults", defaults or "none in the checkpoint"))
    if reply := plan.reply_format:
        reasons = "with" if reply.reasoning else "without"
        rows.append(("reply format", f"{reply.name}, {reasons} reasoning"))
    return Section(f"Model {model}", rows)


def _device(plan: Plan) -> Section:
    built_in = [each for each in plan.plugins if each.distribution == CORE_DISTRIBUTION]
    installed = [each for each in plan.plugins if each not in built_in]
    rows = [
        *plan.facts.items(),
        ("features in use", ", ".join(sorted(plan.config.features)) or "none"),
        ("plugins", ", ".join(f"{each.name} {each.version}" for each in installed)),
        ("built in", ", ".join(each.name for each in built_in) or "none"),
    ]
    return Section(f"Device {device_label(plan)}", rows)


def _ranks(plan: Plan) -> Section:
    rows = []
    for each in plan.ranks:
        place = each.config.placement
        role = f"replica {place.data_rank}, stage {place.pipeline_rank}, share {place.tensor_rank}"
        layers = len(each.config.model.layers)
        holds = f"{layers} layer{'s' * (layers > 1)}, {format_bytes(each.cache_bytes)} of cache"
        rows.append((f"rank {place.rank}", f"{role}: {holds}, in process {each.facts['process']}"))
    return Section("Ranks, of which the other sections show the first", rows)


def _adjustments(plan: Plan) -> Section:
    rows = [
        (
            each.setting,
            f"{_show(each.previous)} -> {_show(each.value)}, by {each.by}: {each.reason}",
        )
        for each in plan.adjustments
    ]
    return Section("Adjusted settings", rows or [("none",)])


def _show(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(value) or "none"
    return "unset" if value is None else str(value)


def _memory(plan: Plan) -> Section:
    budget = plan.budget
    parts = [(item.name, item.size_bytes, "blue") for item in budget.items]
    parts.append(("KV cache", plan.cache_bytes, "green"))
    if unused_bytes := budget.cache_bytes - plan.cache_bytes:
        parts.append(("not used", unused_bytes, "dim"))
    rows: list[tuple[str | Styled | Bar, ...]] = []
    for name, size_bytes, style in parts:
        share = size_bytes / budget.total_bytes
        rows.append((name, format_bytes(size_bytes), f"{share:.1%}", Bar(share, style)))
    rows.append((Styled("total", "bold"), Styled(format_bytes(budget.total_bytes), "bold")))
    return Section("Memory", rows, "<>><")


def _cache(plan: Plan) -> Section:
    config, cost = (plan.ranks[0] if plan.ranks else plan).config, plan.cache_cost
    block_size = config.settings.block_size
    if not plan.cache_bytes:
        keeps = "its own state" if config.model.task == "generate" else "nothing"
        return Section("KV cache", [(f"none: this model keeps {keeps} between steps",)])
    rows = [("size", f"{format_bytes(plan.cache_bytes)} of {config.kv_cache_dtype}")]
    if config.state_bytes:
        sequences = config.settings.max_num_seqs
        snapshots = config.num_state_slots - sequences
        rows = [
            ("size", f"{format_bytes(plan.cache_bytes)}, with blocks of {config.kv_cache_dtype}"),
            (
                "recurrent state",
                f"{format_bytes(config.state_bytes)} of {config.settings.mamba_cache_dtype}, for "
                f"{sequences:,} sequences{f', {snapshots:,} snapshots' if snapshots else ''} and a "
                "scratch slot",
            ),
        ]
    if cost.bytes_per_block:
        holds = f"{plan.num_blocks * block_size:,} tokens"
        if "cache-groups" in config.features:
            count = plan.num_blocks / config.blocks_held(plan.max_model_len)
            holds = f"{count:,.1f} sequences of {plan.max_model_len:,} tokens, as windows slide"
        rows += [
            ("holds", holds),
            (
                "blocks",
                f"{plan.num_blocks:,} of {block_size} tokens, {format_bytes(cost.bytes_per_block)} "
                f"each, and {format_bytes(cost.fixed_bytes)} fixed",
            ),
        ]
    for limit in plan.limits:
        rows.append(("limit", f"{format_bytes(limit.cache_bytes)}, by {limit.by}: {limit.reason}"))
    return Section("KV cache", rows)


def _warm_ups(plan: Plan) -> Section:
    rows = [(each.by, *_timing(plan, each.seconds), each.summary) for each in plan.warm_ups]
    return Section("Warm-up", rows, "<<<")


def _phases(plan: Plan) -> Section:
    rows = [
        (phase.name, *_timing(plan, phase.seconds), _signed_bytes(phase.memory_bytes))
        for phase in plan.phases
    ]
    return Section("Start-up", rows, "<>>")


def _timing(plan: Plan, seconds: float) -> list[str]:
    """Return the cell for a time, or no cell: a simulator's speed says nothing of the device's."""
    return [] if plan.config.settings.simulate else [f"{seconds:.2f} s"]


def _signed_bytes(size_bytes: int) -> str:
    return ("-" if size_bytes < 0 else "+") + format_bytes(abs(size_bytes))
