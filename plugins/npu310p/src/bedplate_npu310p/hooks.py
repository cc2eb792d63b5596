"""The entry point. What needs torch or the SDK is imported inside the hook that uses it."""

from __future__ import annotations

import json
from collections.abc import Sequence

from bedplate.plugin import (
    VERSION_1_FEATURES,
    Adjustment,
    Cache,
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
    SavedTensor,
    WarmUp,
    hookimpl,
)
from bedplate_ascend.budget import itemise_memory, measure_use
from bedplate_ascend.device import environment
from bedplate_ascend.discovery import PCI_ID_OF_310P, find_hardware, probe_chips
from bedplate_ascend.errors import explaining_memory
from bedplate_ascend.graphs import GraphRunner, warm_up
from bedplate_npu310p.adjustments import adjustments, refuse_unsupported
from bedplate_npu310p.blocks import attention_specs
from bedplate_npu310p.device import Npu310pDevice
from bedplate_npu310p.host_memory import read_host_memory
from bedplate_npu310p.options import Npu310pOptions
from bedplate_npu310p.type_map import TYPE_MAP, type_map

manifest = Manifest(
    contract=1,
    options=Npu310pOptions,
    features=VERSION_1_FEATURES | {"adapters", "images", "added-biases"},
    own_process=True,
    simulator="bedplate_npu310p.simulator",
)


@hookimpl
def bedplate_probe() -> Probe:
    hardware = find_hardware()
    is_other = hardware.pci_ids and PCI_ID_OF_310P not in hardware.pci_ids
    reason = "the Ascend cards here are not 310Ps. For an A2 or A3, use device 'npu'."
    return probe_chips(hardware, reason if is_other else None)


@hookimpl
def bedplate_adjust_config(config: Config) -> list[Adjustment]:
    refuse_unsupported(config)
    return list(adjustments(config))


@hookimpl
def bedplate_environment(config: Config) -> dict[str, str]:
    return environment(config)


@hookimpl
def bedplate_init_device(config: Config, placement: Placement) -> Device:
    return Npu310pDevice(config, placement)


@hookimpl
def bedplate_ops(config: Config, device: Npu310pDevice, fallback: Ops) -> Ops:
    from bedplate_npu310p.ops import Npu310pOps

    return Npu310pOps(fallback, config, device)


@hookimpl
def bedplate_wrap_graph(config: Config, device: Npu310pDevice, runner: Runner) -> Runner | None:
    longest = config.max_model_len
    # A window needs a mask as long as the context, so such steps have no fixed shape.
    has_window = any((spec.sliding_window or longest) < longest for spec in attention_specs(config))
    if config.settings.enforce_eager or has_window or config.model.task == "embed":
        return None
    # The kernel reads no more of a table than it needs, so one width serves every context.
    sizes = config.options(Npu310pOptions).capture_sizes
    if config.settings.tensor_parallel_size > 1:  # The vendor allows two graphs with collectives.
        sizes = (min(sizes), max(sizes))
    return GraphRunner(runner, config, device, sizes, [config.max_blocks_per_seq])


@hookimpl
def bedplate_determine_memory(
    config: Config, device: Npu310pDevice, weights_bytes: int, run_step: RunStep
) -> MemoryBudget:
    use = measure_use(config, device, weights_bytes, run_step)
    if device.is_rc_mode:
        available_bytes, host_bytes = read_host_memory()
        use = {"in use on the host, weights included": host_bytes - available_bytes}
    return itemise_memory(
        device.memory().total_bytes,
        use,
        utilization=config.settings.memory_utilization,
        workspace_share=config.options(Npu310pOptions).workspace_share,
    )


@hookimpl
def bedplate_allocate_cache(config: Config, device: Device, num_blocks: int) -> Cache:
    """The NZ format only reorders values, so the cost is the plain layout's."""
    from bedplate_npu310p.cache import NzCache

    with explaining_memory("for the KV cache", "Lower memory_utilization or block_size."):
        return NzCache(config, device.torch_device, num_blocks)


@hookimpl
def bedplate_warm_up(runner: Runner, run_step: RunStep, progress: Progress) -> WarmUp:
    note = "skipped the ATB warm-up, whose op the 310P lacks"
    Logger("npu310p").info(note)
    return warm_up(runner, run_step, progress, note)


@hookimpl
def bedplate_shard_metadata(tensors: Sequence[SavedTensor]) -> dict[str, bytes]:
    return {TYPE_MAP: json.dumps(type_map(tensors), indent=2).encode()}
