"""`bedplate bench`: how fast a model runs on this machine."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median
from typing import Annotated, Any

import typer

from bedplate import Engine, Plan, SettingsError, UnsupportedError
from bedplate.builtin.commands.report import Section, print_report
from bedplate.builtin.commands.workloads import (
    SHORTEST_CONTEXT,
    WORKLOADS,
    Workload,
    format_spread,
    time_requests,
)
from bedplate.cli import AsJson, EngineFlags, ModelName, note, showing_progress, write_json

Rates = dict[Workload, list[float]]

_WARM_UP_TOKENS = 2  # a step of prefill and one of decode


def bench(
    model: ModelName,
    *,
    rounds: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many times to run each workload.")
    ] = 3,
    as_json: AsJson = False,
    flags: EngineFlags,
) -> None:
    """Measure tokens per second in decode, in prefill and in a batch of requests."""
    with flags.with_defaults(enable_prefix_caching=False).start(model) as engine:
        plan = engine.plan
        if plan.config.settings.simulate:
            raise UnsupportedError(
                f"{plan.device} is simulated, and a simulator's speed says nothing of the "
                "hardware's. Run this on the real device, without `simulate`."
            )
        rates = _measure(engine, _fit_workloads(plan.max_model_len), rounds)
    if as_json:
        write_json(_describe(model, plan, rates))
    else:
        _print_rates(model, plan, rates)


def _fit_workloads(context: int) -> list[Workload]:
    if context < SHORTEST_CONTEXT:
        raise SettingsError(
            f"A context of {context} tokens is too short to time. "
            f"Set max_model_len to {SHORTEST_CONTEXT} or more."
        )
    fitted = [workload.within(context) for workload in WORKLOADS]
    for whole, cut in zip(WORKLOADS, fitted, strict=True):
        if cut != whole:
            note(f"To fit the context of {context} tokens, {cut.name} is {cut}, not {whole}.")
    return fitted


def _measure(engine: Engine, workloads: Sequence[Workload], rounds: int) -> Rates:
    """Run the workloads in turns, so that a busy moment does not spoil every run of one."""
    vocab_size = engine.plan.config.model.vocab_size
    rates: Rates = {workload: [] for workload in workloads}
    runs = [(number, workload) for number in range(1 + rounds) for workload in workloads]
    with showing_progress() as report:
        for done, (number, workload) in enumerate(runs):
            if report:
                report("Measuring", done, len(runs))
            prompts = workload.prompts(vocab_size, seed=number)
            if number == 0:
                time_requests(
                    engine, prompts, min(workload.new_tokens, _WARM_UP_TOKENS), engine.adapters
                )
            else:
                timing = time_requests(engine, prompts, workload.new_tokens, engine.adapters)
                rates[workload].append(workload.rate(timing))
    return rates


def _print_rates(model: str, plan: Plan, rates: Rates) -> None:
    settings = plan.config.settings
    facts = {"model": model, "weights": settings.quantization or plan.config.dtype, **plan.facts}
    if settings.speculative:
        facts["speculation"] = f"{settings.speculative}, which random prompts flatter"
    rows = [(each.name, str(each), format_spread(values)) for each, values in rates.items()]
    print_report(
        [
            Section(f"Device {plan.device}", list(facts.items())),
            Section("Tokens per second: median (range)", rows, "<<<"),
        ]
    )


def _describe(model: str, plan: Plan, rates: Rates) -> dict[str, Any]:
    return {
        "model": model,
        "device": plan.device,
        "dtype": plan.config.dtype,
        "facts": dict(plan.facts),
        "settings": plan.config.settings.model_dump(mode="json"),
        "workloads": {
            workload.name: {
                "requests": workload.requests,
                "prompt_tokens": workload.prompt_tokens,
                "new_tokens": workload.new_tokens,
                "cut": workload not in WORKLOADS,
                "tokens_per_second": median(values),
                "rounds": values,
            }
            for workload, values in rates.items()
        },
    }
