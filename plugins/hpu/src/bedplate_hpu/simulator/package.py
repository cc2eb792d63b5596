"""Serves the stand-in under the SDK's module paths."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch

from bedplate_hpu.simulator import experts, kernels  # noqa: F401 (it defines torch ops)
from bedplate_hpu.simulator.card import Card
from bedplate_hpu.simulator.compiler import register_backend
from bedplate_hpu.simulator.graphs import wrap_in_hpu_graph
from bedplate_hpu.simulator.metrics import metric_localcontext
from bedplate_testing.simulation import ServedModule, SimulatedDevice, names_from, serve_modules

_ROOT = "habana_frameworks.torch"
_CARD_CALLS = (
    "is_available",
    "device_count",
    "init",
    "synchronize",
    "get_device_name",
    "mem_get_info",
    "memory_stats",
    "memory_allocated",
    "max_memory_allocated",
    "reset_peak_memory_stats",
)


def install_package(device: SimulatedDevice, *, name: str, busy: bool) -> None:
    card = _publish(device)
    card.reset(name=name, busy=busy)
    hpu = vars(device.module)
    if card.is_lazy():
        hpu["wrap_in_hpu_graph"] = partial(wrap_in_hpu_graph, card)
    else:
        hpu.pop("wrap_in_hpu_graph", None)


@cache
def _publish(device: SimulatedDevice) -> Card:
    card = Card(device)
    register_backend(card)
    modules = {
        f"{_ROOT}.{path}": ServedModule(names, into=device.module if path == "hpu" else None)
        for path, names in _contents(card).items()
    }
    root = ServedModule(imports=[path for path in modules if not path.startswith(f"{_ROOT}.hpex")])
    serve_modules({"habana_frameworks": ServedModule(), _ROOT: root, **modules})
    return card


def _contents(card: Card) -> dict[str, dict[str, Any]]:
    """Return each module's names, by its path under the root."""
    return {
        "core": names_from(card, "mark_step", "hpu_inference_set_env"),
        "distributed": {},
        "distributed.hccl": names_from(card, "initialize_distributed_hpu"),
        "hpex": {},
        "hpex.kernels": names_from(
            kernels, "FusedSDPA", "RotaryPosEmbeddingMode", "apply_rotary_pos_emb"
        ),
        "hpex.normalization": names_from(kernels, "FusedRMSNorm"),
        # The compiler compares every class that traced code calls with these two.
        "hpu": {**names_from(card, *_CARD_CALLS), "Stream": torch.Stream, "Event": torch.Event},
        "hpu.metrics": {"metric_localcontext": partial(metric_localcontext, card.simulated)},
        "hpu.random": names_from(card, "manual_seed_all"),
        "internal": {},
        "internal.bridge_config": names_from(card, "env_setting"),
        "utils": {},
        "utils.internal": names_from(card, "is_lazy"),
    }
