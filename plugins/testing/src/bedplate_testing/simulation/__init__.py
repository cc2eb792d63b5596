"""A simulated torch device, for stand-in SDKs to build on. Importing it does not import torch.

Only the names exported here are public; the modules that hold them may move.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from bedplate_testing.simulation.device import SimulatedDevice, active_device, install_device
from bedplate_testing.simulation.kernels import define_kernel, require
from bedplate_testing.simulation.modules import ServedModule, names_from, serve_modules
from bedplate_testing.simulation.options import SimulatorOptions
from bedplate_testing.simulation.traffic import Traffic

if TYPE_CHECKING:
    from bedplate_testing.simulation.graph import Graph
else:

    def __getattr__(name):
        if name != "Graph":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from bedplate_testing.simulation.graph import Graph

        return Graph


__all__ = [
    "Graph",
    "ServedModule",
    "SimulatedDevice",
    "SimulatorOptions",
    "Traffic",
    "active_device",
    "define_kernel",
    "install_device",
    "names_from",
    "require",
    "serve_modules",
]
