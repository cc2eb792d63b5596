"""The entry point of the runner. Xlite and torch are imported inside the hooks that use them."""

from __future__ import annotations

import os
import time
from collections.abc import Generator, Sequence

from bedplate.plugin import (
    DTYPE_BYTES,
    PLAIN_LAYOUT,
    Adjustment,
    Config,
    Device,
    Manifest,
    Ops,
    Placement,
    Runner,
    RunStep,
    SequenceShape,
    SettingsError,
    WarmUp,
    WeightSpec,
    hookimpl,
)
from bedplate_xlite.description import has_experts
from bedplate_xlite.options import XliteOptions
from bedplate_xlite.refusals import check_config, check_device, check_installed, import_xlite

_DEFAULT_PORT = "10266"

manifest = Manifest(
    contract=1,
    options=XliteOptions,
    features={
        *("tied-embeddings", "qkv-bias", "head-norms", "scaled-rope", "tensor-parallel"),
        *("added-biases", "experts"),
    },
    cache_layouts=(PLAIN_LAYOUT,),
    own_process=True,
    replicas_in_step=has_experts,
    simulator="bedplate_xlite.simulator",
)


@hookimpl
def bedplate_adjust_config(config: Config) -> list[Adjustment]:
    check_config(config)
    if config.dtype == "float32":
        return [Adjustment(setting="dtype", value="bfloat16", reason="Xlite has no float32")]
    if config.dtype == "float16" and (has_experts(config) or config.scheme == "w8a8"):
        reason = "Xlite runs experts and W8A8 only in bfloat16"
        return [Adjustment(setting="dtype", value="bfloat16", reason=reason)]
    if config.kv_cache_dtype in DTYPE_BYTES.keys() - {config.dtype}:
        reason = "Xlite caches keys and values in the type of the weights"
        return [Adjustment(setting="kv_cache_dtype", value=config.dtype, reason=reason)]
    return []


@hookimpl
def bedplate_environment(config: Config, placement: Placement) -> dict[str, str] | None:
    """Each replica of a dense model is a runtime by itself, whose ranks need ports of their own."""
    if not placement.data_rank or has_experts(config):
        return None
    first = os.environ.get("XLITE_PORT", _DEFAULT_PORT)
    if not first.strip().isdecimal():
        raise SettingsError(f"XLITE_PORT is {first!r}. Give a port's number, or unset it.")
    return {"XLITE_PORT": str(int(first) + placement.data_rank)}


@hookimpl(wrapper=True)
def bedplate_init_device(config: Config) -> Generator[None, Device, Device]:
    device = yield
    check_device(config.settings.device, device)
    return device


@hookimpl(wrapper=True)
def bedplate_ops(config: Config, weights: Sequence[WeightSpec]) -> Generator[None, Ops, Ops]:
    check_installed(import_xlite(), config, [weight.name for weight in weights])
    return (yield)


@hookimpl
def bedplate_wrap_graph(config: Config, device: Device, runner: Runner) -> Runner:
    from bedplate_xlite.runner import XliteRunner

    return XliteRunner(runner, config, device, import_xlite())


@hookimpl
def bedplate_warm_up(config: Config, run_step: RunStep) -> WarmUp:
    if not config.settings.warm_up:
        return WarmUp(summary="nothing to compile; Xlite takes any shape")
    started = time.perf_counter()
    run_step([SequenceShape(query_len=1)])
    summary = "ran one token; Xlite takes any shape"
    return WarmUp(summary=summary, seconds=time.perf_counter() - started)
