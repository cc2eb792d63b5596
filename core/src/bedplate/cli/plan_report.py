"""A plan as people read it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType
from rich.measure import Measurement
from rich.text import Text

from bedplate import Plan
from bedplate.cli.report import Section, plain, print_report, table
from bedplate.plugin import format_bytes

_BAR_WIDTH = 24


def print_plan(model: str, plan: Plan) -> None:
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
    rows = [
        ("architecture", f"{config.model.architecture}, {len(config.model.layers)} layers"),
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
    return Section(f"Model {model}", table(rows, "<<"))


def _device(plan: Plan) -> Section:
    plugins = ", ".join(f"{plugin.name} {plugin.version}" for plugin in plan.plugins)
    simulated = " (simulated)" if plan.config.settings.simulate else ""
    rows = [*plan.facts.items(), ("plugins", plugins)]
    return Section(f"Device {plan.device}{simulated}", table(rows, "<<"))


def _ranks(plan: Plan) -> Section:
    rows = []
    for each in plan.ranks:
        place = each.config.placement
        role = f"replica {place.data_rank}, stage {place.pipeline_rank}, share {place.tensor_rank}"
        layers = len(each.config.model.layers)
        holds = f"{layers} layer{'s' * (layers > 1)}, {format_bytes(each.cache_bytes)} of cache"
        rows.append((f"rank {place.rank}", f"{role}: {holds}, in process {each.facts['process']}"))
    return Section("Ranks, of which the other sections show the first", table(rows, "<<"))


def _adjustments(plan: Plan) -> Section:
    rows = [
        (
            each.setting,
            f"{_show(each.previous)} -> {_show(each.value)}, by {each.by}: {each.reason}",
        )
        for each in plan.adjustments
    ]
    return Section("Adjusted settings", table(rows or [("none",)], "<<"))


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
    rows: list[tuple[RenderableType, ...]] = []
    for name, size_bytes, style in parts:
        share = size_bytes / budget.total_bytes
        rows.append((name, format_bytes(size_bytes), f"{share:.1%}", _Bar(share, style)))
    rows.append((plain("total", "bold"), plain(format_bytes(budget.total_bytes), "bold")))
    return Section("Memory", table(rows, "<>><"))


def _cache(plan: Plan) -> Section:
    config, cost = (plan.ranks[0] if plan.ranks else plan).config, plan.cache_cost
    block_size = config.settings.block_size
    if not plan.cache_bytes:
        return Section("KV cache", table([("none: this model keeps nothing between steps",)], "<"))
    rows = [("size", f"{format_bytes(plan.cache_bytes)} of {config.kv_cache_dtype}")]
    if config.state_bytes:
        rows = [
            ("size", f"{format_bytes(plan.cache_bytes)}, with blocks of {config.kv_cache_dtype}"),
            (
                "recurrent state",
                f"{format_bytes(config.state_bytes)} of {config.settings.mamba_cache_dtype}, for "
                f"{config.num_state_slots:,} sequences and a scratch slot",
            ),
        ]
    if cost.bytes_per_block:
        rows += [
            ("holds", f"{plan.num_blocks * block_size:,} tokens"),
            (
                "blocks",
                f"{plan.num_blocks:,} of {block_size} tokens, {format_bytes(cost.bytes_per_block)} "
                f"each, and {format_bytes(cost.fixed_bytes)} fixed",
            ),
        ]
    for limit in plan.limits:
        rows.append(("limit", f"{format_bytes(limit.cache_bytes)}, by {limit.by}: {limit.reason}"))
    return Section("KV cache", table(rows, "<<"))


def _warm_ups(plan: Plan) -> Section:
    rows = [(each.by, *_timing(plan, each.seconds), each.summary) for each in plan.warm_ups]
    return Section("Warm-up", table(rows, "<<<"))


def _phases(plan: Plan) -> Section:
    rows = [
        (phase.name, *_timing(plan, phase.seconds), _signed_bytes(phase.memory_bytes))
        for phase in plan.phases
    ]
    return Section("Start-up", table(rows, "<>>"))


def _timing(plan: Plan, seconds: float) -> list[str]:
    """A simulator's speed says nothing of the device's."""
    return [] if plan.config.settings.simulate else [f"{seconds:.2f} s"]


def _signed_bytes(size_bytes: int) -> str:
    return ("-" if size_bytes < 0 else "+") + format_bytes(abs(size_bytes))


@dataclass(frozen=True)
class _Bar:
    """Unlike rich's own bars, it shows its whole length without colour, and in ASCII."""

    share: float
    style: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        width = options.max_width
        full, empty = "#." if options.ascii_only else "█·"
        # Whatever does not read as 0.0% gets a cell.
        filled = max(round(self.share * width), self.share >= 0.0005)
        yield Text.assemble((full * filled, self.style), (empty * (width - filled), "dim"))

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, _BAR_WIDTH)
