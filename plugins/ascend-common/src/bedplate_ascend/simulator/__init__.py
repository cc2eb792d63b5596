"""A stand-in `torch_npu` on a simulated device. Importing this package does not import torch.

Each Ascend plugin has a small add-on that installs it, with that plugin's chip as the default.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from bedplate.plugin import Placement
from bedplate_ascend.simulator.options import AscendSimulatorOptions, SocVersion
from bedplate_testing.simulation import install_device

if TYPE_CHECKING:
    from bedplate_ascend.simulator.chip import Chip

# Otherwise `import torch` would load the real `torch_npu` wherever one is installed.
ENVIRONMENT = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


def install_stand_in(options: AscendSimulatorOptions, placement: Placement | None = None) -> Chip:
    """Make `torch_npu` importable. A repeat starts the SDK afresh, but keeps tensors and graphs."""
    device = install_device("npu", options.memory)
    from bedplate_ascend.simulator.package import install_package

    chip = install_package(options)
    if placement and placement.world_size > 1:
        device.offer_collectives("hccl")
        chip.index = placement.local_rank
    return chip


__all__ = ["ENVIRONMENT", "AscendSimulatorOptions", "SocVersion", "install_stand_in"]
