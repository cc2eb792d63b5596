"""The add-on that `simulate` loads: a stand-in `habana_frameworks.torch` on a simulated device.

Importing it does not import torch.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Literal

from pydantic import Field

from bedplate.plugin import Config, Device, Manifest, hookimpl
from bedplate_testing.simulation import SimulatedDevice, SimulatorOptions, install_device


class GaudiSimulatorOptions(SimulatorOptions):
    card: Literal["gaudi2", "gaudi3"] = Field(default="gaudi2", description="Which card it is.")


manifest = Manifest(contract=1, options=GaudiSimulatorOptions)


def install_stand_in(options: GaudiSimulatorOptions | None = None) -> SimulatedDevice:
    """Make `habana_frameworks.torch` importable, in the mode that `PT_HPU_LAZY_MODE` now names.

    A repeat applies the options and the mode again. Tensors and compiled graphs are kept.
    """
    options = options or GaudiSimulatorOptions()
    device = install_device("hpu", options.memory)
    from bedplate_hpu.simulator.package import install_package

    install_package(device, name=options.card.upper(), busy=options.busy)
    return device


@hookimpl
def bedplate_environment() -> dict[str, str]:
    # Otherwise `import torch` would load the real bridge wherever one is installed.
    return {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


@hookimpl(wrapper=True)
def bedplate_init_device(config: Config) -> Generator[None, Device, Device]:
    install_stand_in(config.options(GaudiSimulatorOptions))
    return (yield)
