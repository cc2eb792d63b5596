"""The entry point. What needs torch is imported inside the hook that uses it."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING

from bedplate.plugin import (
    VERSION_1_FEATURES,
    BudgetItem,
    Config,
    Device,
    Manifest,
    MemoryBudget,
    Placement,
    Probe,
    Progress,
    Runner,
    RunStep,
    WarmUp,
    hookimpl,
)
from bedplate_cuda.buckets import list_buckets

if TYPE_CHECKING:
    from bedplate_cuda.device import CudaDevice

# With "sampling", tokens are chosen on the GPU by the reference's op, and the logits stay there.
# The reference's ops and cache, which this device uses, have all of these.
_FEATURES = {
    *("soft-capping", "attention-sinks", "shared-kv", "clamped-experts", "learned-scales"),
    *("encoder-window", "relative-bias", "sampling", "state-snapshots", "adapters"),
    *("images", "image-attention", "added-biases"),
}

manifest = Manifest(
    contract=1, features=VERSION_1_FEATURES | _FEATURES, simulator="bedplate_cuda.simulator"
)


@hookimpl
def bedplate_probe() -> Probe:
    # The second is the GPU under Windows' Subsystem for Linux.
    if not any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg")):
        return Probe(present=False, detail="no NVIDIA driver; install one, or use `simulate`")
    return Probe(present=True, detail="a GPU driver", priority=-1)


@hookimpl
def bedplate_init_device(placement: Placement) -> Device:
    from bedplate_cuda.device import CudaDevice

    return CudaDevice(placement.local_rank)


@hookimpl
def bedplate_wrap_graph(config: Config, device: Device, runner: Runner) -> Runner | None:
    from bedplate_cuda.graphs import GraphRunner

    return GraphRunner(runner, config, device) if list_buckets(config) else None


@hookimpl
def bedplate_determine_memory(
    config: Config, device: CudaDevice, weights_bytes: int, run_step: RunStep
) -> MemoryBudget:
    activation_bytes = device.measure(run_step)
    # The graphs share one pool, which is as large as the largest of them needs.
    largest = list_buckets(config)[-1:]
    graph_bytes = sum(device.measure(run_step, bucket.shapes(config)) for bucket in largest)
    memory = device.memory()
    sizes = {
        "CUDA and other programs": memory.total_bytes - memory.free_bytes - memory.used_bytes,
        "kept free": int(memory.total_bytes * (1 - config.settings.memory_utilization)),
        "weights": weights_bytes,
        "buffers": max(0, memory.used_bytes - weights_bytes),
        "activations": activation_bytes,
        "graphs": graph_bytes,
    }
    items = tuple(BudgetItem(name=name, size_bytes=size) for name, size in sizes.items())
    return MemoryBudget(total_bytes=memory.total_bytes, items=items)


@hookimpl
def bedplate_warm_up(config: Config, run_step: RunStep, progress: Progress) -> WarmUp:
    buckets, started = list_buckets(config), time.perf_counter()
    if not config.settings.warm_up:
        return WarmUp(summary=f"{len(buckets)} CUDA graphs to capture at first use")
    # Largest first, so that the others fit in the pool that it leaves.
    for done, bucket in enumerate(reversed(buckets), start=1):
        run_step(bucket.shapes(config))
        progress("Capturing CUDA graphs", done, len(buckets))
    seconds = time.perf_counter() - started
    return WarmUp(summary=f"captured {len(buckets)} CUDA graphs", seconds=seconds)
