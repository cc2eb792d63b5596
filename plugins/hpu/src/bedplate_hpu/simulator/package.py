"""Serves the stand-in under the SDK's module paths."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from functools import cache, partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from bedplate_hpu.simulator import kernels
from bedplate_hpu.simulator.card import Card
from bedplate_hpu.simulator.compiler import register_backend
from bedplate_hpu.simulator.graphs import wrap_in_hpu_graph
from bedplate_hpu.simulator.metrics import metric_localcontext
from bedplate_testing.simulation import SimulatedDevice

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


def install_package(device: SimulatedDevice, *, busy: bool) -> None:
    card = _publish(device)
    card.reset(busy=busy)
    hpu = vars(device.module)
    if card.is_lazy():
        hpu["wrap_in_hpu_graph"] = partial(wrap_in_hpu_graph, card)
    else:
        hpu.pop("wrap_in_hpu_graph", None)


@cache
def _publish(device: SimulatedDevice) -> Card:
    card = Card(device)
    register_backend(card)
    sys.meta_path.insert(0, _Importer(card))
    return card


def _contents(card: Card) -> dict[str, dict[str, Any]]:
    """Return each module's names, by its path under the root."""
    return {
        "core": _taken(card, "mark_step"),
        "distributed": {},
        "distributed.hccl": _taken(card, "initialize_distributed_hpu"),
        "hpex": {},
        "hpex.kernels": _taken(
            kernels, "FusedSDPA", "RotaryPosEmbeddingMode", "apply_rotary_pos_emb"
        ),
        "hpex.normalization": _taken(kernels, "FusedRMSNorm"),
        "hpu": _taken(card, *_CARD_CALLS),
        "hpu.metrics": {"metric_localcontext": partial(metric_localcontext, card.simulated)},
        "hpu.random": _taken(card, "manual_seed_all"),
        "internal": {},
        "internal.bridge_config": _taken(card, "env_setting"),
        "utils": {},
        "utils.internal": _taken(card, "is_lazy"),
    }


def _taken(owner: object, *names: str) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names}


class _Importer(MetaPathFinder, Loader):
    """Comes before an installed SDK. Importing the root brings every module but those of hpex."""

    def __init__(self, card: Card) -> None:
        self._torch_hpu = card.simulated.module
        self._modules: dict[str, dict[str, Any]] = {"habana_frameworks": {}, _ROOT: {}}
        self._modules |= {f"{_ROOT}.{path}": names for path, names in _contents(card).items()}

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if fullname in self._modules else None

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        if spec.name != f"{_ROOT}.hpu":
            return None
        self._torch_hpu.__name__ = spec.name
        return self._torch_hpu

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._modules[module.__name__])
        if module.__name__ == _ROOT:
            for name in self._modules:
                if name.startswith(f"{_ROOT}.") and not name.startswith(f"{_ROOT}.hpex"):
                    importlib.import_module(name)
