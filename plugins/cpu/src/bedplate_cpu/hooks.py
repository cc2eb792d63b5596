"""The entry point. What needs torch or the kernels is imported inside the hook that uses it."""

from __future__ import annotations

import importlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from bedplate.plugin import (
    VERSION_1_FEATURES,
    Adjustment,
    Cache,
    CacheCost,
    Config,
    Device,
    Manifest,
    MemoryBudget,
    MemoryLimit,
    Model,
    Ops,
    Placement,
    PortableWeight,
    Probe,
    Progress,
    Runner,
    RunStep,
    SequenceShape,
    WarmUp,
    WeightSpec,
    hookimpl,
)
from bedplate_cpu.adjustments import adjustments, refuse_unsupported
from bedplate_cpu.budget import itemise_memory, limit_cache
from bedplate_cpu.host import find_architecture, processor_name
from bedplate_cpu.options import CpuOptions

if TYPE_CHECKING:
    from torch import Tensor

    from bedplate_cpu.device import CpuDevice

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"

_FEATURES = {
    *("soft-capping", "attention-sinks", "shared-kv", "clamped-experts", "learned-scales"),
    *(
        "encoder-window",
        "relative-bias",
        "cache-groups",
        "state-snapshots",
        "sequence-ids",
        "torch-models",
        "adapters",
        "images",
        "image-attention",
        "added-biases",
    ),
}

manifest = Manifest(contract=1, options=CpuOptions, features=VERSION_1_FEATURES | _FEATURES)


@hookimpl
def bedplate_probe() -> Probe:
    return Probe(
        present=True, detail=f"{processor_name()} ({find_architecture().name})", priority=0
    )


@hookimpl
def bedplate_adjust_config(config: Config) -> list[Adjustment]:
    refuse_unsupported(config)
    return list(adjustments(config))


@hookimpl
def bedplate_init_device(config: Config, placement: Placement) -> Device:
    # Before the kernels, so that they bind to the OpenMP runtime that torch brings.
    _import_torch_alone()
    from bedplate_cpu.device import CpuDevice

    return CpuDevice(config.options(CpuOptions), placement, bool(config.settings.kv_connector))


def _import_torch_alone() -> None:
    """torch imports every vendor's extension that is installed, and fails if any of them does."""
    with ExitStack() as undo:
        if _AUTOLOAD not in os.environ:
            os.environ[_AUTOLOAD] = "0"
            undo.callback(os.environ.pop, _AUTOLOAD, None)
        importlib.import_module("torch")


@hookimpl
def bedplate_ops(config: Config, device: CpuDevice, fallback: Ops) -> Ops:
    from bedplate_cpu.eager import CpuOps

    return CpuOps(fallback, config, device)


@hookimpl
def bedplate_wrap_graph(config: Config, runner: Runner) -> Runner | None:
    from bedplate_cpu.replay import ReplayRunner, may_record

    return ReplayRunner(runner) if may_record(config) else None


@hookimpl
def bedplate_cache_cost(config: Config) -> CacheCost:
    from bedplate_cpu.cache import cache_cost

    return cache_cost(config)


@hookimpl
def bedplate_determine_memory(
    config: Config, device: CpuDevice, runner: Runner, weights_bytes: int
) -> MemoryBudget:
    from bedplate_cpu.replay import activation_bytes

    share_bytes = device.share_of_free_bytes() if config.placement.local_world_size > 1 else None
    activations = activation_bytes(runner)
    return itemise_memory(config, device.memory(), weights_bytes, activations, share_bytes)


@hookimpl
def bedplate_limit_memory(
    config: Config, budget: MemoryBudget, cost: CacheCost
) -> MemoryLimit | None:
    return limit_cache(config, budget, cost)


@hookimpl
def bedplate_allocate_cache(config: Config, num_blocks: int) -> Cache:
    from bedplate_cpu.cache import CpuCache

    return CpuCache(config, num_blocks)


@hookimpl
def bedplate_calibrate(
    model: Model,
    texts: Sequence[Sequence[int]],
    read: Callable[[WeightSpec], Tensor],
    progress: Progress,
) -> Mapping[str, PortableWeight]:
    from bedplate_cpu.calibration import calibrate

    return calibrate(model, texts, read, progress)


@hookimpl
def bedplate_warm_up(config: Config, run_step: RunStep) -> WarmUp:
    if not config.settings.warm_up:
        return WarmUp(summary="nothing to compile; the kernels take any shape")
    started = time.perf_counter()
    run_step([SequenceShape(query_len=1)])
    summary = "ran one token; the kernels take any shape"
    return WarmUp(summary=summary, seconds=time.perf_counter() - started)
