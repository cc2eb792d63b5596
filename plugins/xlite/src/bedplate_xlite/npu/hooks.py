"""The entry point of `npu`: the reference ops and cache, on an Ascend A2 or A3."""

from __future__ import annotations

from collections.abc import Generator

from pydantic import Field

from bedplate.plugin import (
    ALL_LAYERS,
    VERSION_1_FEATURES,
    Adjustment,
    Cache,
    Capabilities,
    Config,
    Device,
    Logger,
    Manifest,
    MemoryBudget,
    Ops,
    Placement,
    Probe,
    Progress,
    Runner,
    RunStep,
    WarmUp,
    hookimpl,
)
from bedplate_ascend.budget import itemise_memory, measure_use
from bedplate_ascend.device import SOC_VERSIONS_A2_A3, AscendDevice, environment
from bedplate_ascend.discovery import PCI_ID_OF_310P, find_hardware, probe_chips
from bedplate_ascend.errors import explaining_memory
from bedplate_ascend.graphs import GraphRunner, warm_up
from bedplate_ascend.options import AscendOptions

_BEST_BLOCK_SIZE = 128


class NpuOptions(AscendOptions):
    workspace_share: float = Field(
        0.1,
        ge=0,
        lt=1,
        description="Share of the spare memory that is kept for kernels and graphs.",
    )


manifest = Manifest(
    contract=1,
    options=NpuOptions,
    features=VERSION_1_FEATURES
    | {"adapters", "images", "image-attention", "added-biases", "experts"},
    own_process=True,
    simulator="bedplate_xlite.npu.simulator",
)


@hookimpl
def bedplate_probe() -> Probe:
    hardware = find_hardware()
    is_other = hardware.pci_ids == {PCI_ID_OF_310P}
    reason = "the Ascend cards here are 310Ps. Use device 'npu310p'."
    # A chip that is on no PCI card is more likely a 310P.
    return probe_chips(hardware, reason if is_other else None, 100 if hardware.pci_ids else 90)


@hookimpl
def bedplate_adjust_config(config: Config) -> list[Adjustment] | None:
    if not config.is_default("block_size"):
        return None
    reason = "the vendor's runtimes are tuned for it"
    return [Adjustment(setting="block_size", value=_BEST_BLOCK_SIZE, reason=reason)]


@hookimpl
def bedplate_environment(config: Config) -> dict[str, str]:
    return environment(config)


@hookimpl
def bedplate_init_device(config: Config, placement: Placement) -> Device:
    device = AscendDevice(config, placement, SOC_VERSIONS_A2_A3)
    from bedplate_ascend.w8a8 import PUBLISHED

    device.capabilities = Capabilities(layers=ALL_LAYERS, schemes=(PUBLISHED,))
    return device


@hookimpl
def bedplate_ops(config: Config, device: Device, fallback: Ops) -> Ops:
    from bedplate_xlite.npu.ops import NpuOps

    return NpuOps(fallback, config, device.torch_device)


@hookimpl
def bedplate_wrap_graph(config: Config, device: AscendDevice, runner: Runner) -> Runner | None:
    if config.settings.enforce_eager or config.model.task == "embed":
        return None
    # The reference attention reads a whole table, so short contexts get narrow ones.
    most = config.max_blocks_per_seq
    widths = {min(most, 4**power) for power in range(1, most.bit_length() + 1)}
    sizes = config.options(NpuOptions).capture_sizes
    return GraphRunner(runner, config, device, sizes, sorted(widths))


@hookimpl
def bedplate_determine_memory(
    config: Config, device: AscendDevice, weights_bytes: int, run_step: RunStep
) -> MemoryBudget:
    return itemise_memory(
        device.memory().total_bytes,
        measure_use(config, device, weights_bytes, run_step),
        utilization=config.settings.memory_utilization,
        workspace_share=config.options(NpuOptions).workspace_share,
    )


@hookimpl(wrapper=True)
def bedplate_allocate_cache() -> Generator[None, Cache, Cache]:
    """The vendor's kernels read whole blocks, where a masked NaN would still spoil the sum."""
    with explaining_memory("for the KV cache", "Lower memory_utilization or block_size."):
        cache = yield
    for layer in cache.layers:
        for tensor in layer:
            tensor.zero_()
    return cache


@hookimpl
def bedplate_warm_up(
    device: Device, runner: Runner, run_step: RunStep, progress: Progress
) -> WarmUp:
    return warm_up(runner, run_step, progress, _warm_up_atb(device.torch_device))


def _warm_up_atb(torch_device: str) -> str:
    """ATB's first call is slow, whichever op it is."""
    import torch
    import torch_npu

    factor = torch.ones(2, 4, dtype=torch.float16, device=torch_device)
    total = torch.zeros(4, 4, dtype=torch.float32, device=torch_device)
    try:
        torch_npu._npu_matmul_add_fp32(factor, factor, total)
    except OSError as error:
        Logger("npu").warning(f"ATB does not load, so other plugins cannot use it: {error}")
        return "ATB is not installed"
    return "warmed up ATB"
