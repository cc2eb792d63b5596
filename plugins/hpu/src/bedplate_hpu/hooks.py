"""The entry point. What needs torch or the SDK is imported inside the hook that uses it."""

from __future__ import annotations

from bedplate.plugin import (
    VERSION_1_FEATURES,
    Adjustment,
    Cache,
    CacheCost,
    Config,
    Device,
    Logger,
    Manifest,
    MemoryBudget,
    MemoryLimit,
    Ops,
    Placement,
    Probe,
    Progress,
    Runner,
    RunStep,
    WarmUp,
    hookimpl,
)
from bedplate_hpu.adjustments import adjustments, refuse_unsupported
from bedplate_hpu.budget import itemise_memory, limit_to_need, most_blocks
from bedplate_hpu.device import HpuDevice
from bedplate_hpu.errors import explaining_memory
from bedplate_hpu.options import HpuOptions
from bedplate_hpu.probe import probe
from bedplate_hpu.variables import bridge_environment, ignored_variables, read_options

manifest = Manifest(
    contract=1,
    options=HpuOptions,
    features=VERSION_1_FEATURES
    | {"adapters", "images", "image-attention", "sampling", "added-biases"},
    own_process=True,
    simulator="bedplate_hpu.simulator",
)


@hookimpl
def bedplate_probe() -> Probe:
    return probe()


@hookimpl
def bedplate_adjust_config(config: Config) -> list[Adjustment]:
    refuse_unsupported(config)
    return list(adjustments(config))


@hookimpl
def bedplate_environment(config: Config, placement: Placement) -> dict[str, str]:
    return bridge_environment(read_options(config), placement)


@hookimpl
def bedplate_init_device(config: Config, placement: Placement) -> Device:
    for message in ignored_variables():
        Logger("hpu").warning(message)
    return HpuDevice(read_options(config), placement)


@hookimpl
def bedplate_ops(config: Config, device: HpuDevice, fallback: Ops) -> Ops:
    from bedplate_hpu.ops import HpuOps

    return HpuOps(fallback, config, device)


@hookimpl
def bedplate_wrap_graph(config: Config, runner: Runner) -> Runner:
    from bedplate_hpu.runner import BucketRunner

    return BucketRunner(runner, config, read_options(config))


@hookimpl
def bedplate_cache_cost(config: Config) -> CacheCost:
    from bedplate_hpu.cache import cache_cost

    return cache_cost(config)


@hookimpl
def bedplate_determine_memory(
    config: Config, device: HpuDevice, runner: Runner, weights_bytes: int, run_step: RunStep
) -> MemoryBudget:
    from bedplate_hpu.cache import cache_cost
    from bedplate_hpu.profiling import measure_activations
    from bedplate_hpu.runner import BucketRunner

    cost, memory, settings = cache_cost(config), device.memory(), config.settings
    # The temporary cache will be gone by the time that the real one is made.
    free_bytes = memory.free_bytes + cost.fixed_bytes
    blocks = most_blocks(config, cost, free_bytes)
    return itemise_memory(
        total_bytes=memory.total_bytes,
        free_bytes=free_bytes,
        weights_bytes=weights_bytes,
        activation_bytes=measure_activations(device, runner.find(BucketRunner), run_step, blocks),
        utilization=settings.memory_utilization,
        graph_reserve=0 if settings.enforce_eager else read_options(config).graph_reserve,
    )


@hookimpl
def bedplate_limit_memory(config: Config, cost: CacheCost) -> MemoryLimit | None:
    return limit_to_need(config, cost)


@hookimpl
def bedplate_allocate_cache(config: Config, device: HpuDevice, num_blocks: int) -> Cache:
    from bedplate_hpu.cache import HpuCache
    from bedplate_hpu.fp8.plan import Fp8Plan

    remedy = "Lower memory_utilization." if num_blocks else "Use a smaller model."
    with explaining_memory("for the KV cache", remedy):
        return HpuCache(config, device.torch_device, num_blocks, Fp8Plan(config, device.card))


@hookimpl
def bedplate_warm_up(config: Config, runner: Runner, progress: Progress) -> WarmUp:
    from bedplate_hpu.runner import BucketRunner
    from bedplate_hpu.warm_up import warm_up

    return warm_up(runner.find(BucketRunner), config.settings, progress)
