"""The add-on that `simulate` loads: a stand-in `torch_npu` on a simulated Ascend 310P3.

Importing it does not import torch.
"""

from __future__ import annotations

from collections.abc import Generator

from bedplate.plugin import Config, Device, Manifest, hookimpl
from bedplate_ascend.simulator import (
    ENVIRONMENT,
    AscendSimulatorOptions,
    SocVersion,
    install_stand_in,
)


class Ascend310PSimulatorOptions(AscendSimulatorOptions):
    soc_version: SocVersion = 202


manifest = Manifest(contract=1, options=Ascend310PSimulatorOptions)


@hookimpl
def bedplate_environment() -> dict[str, str]:
    return ENVIRONMENT


@hookimpl(wrapper=True)
def bedplate_init_device(config: Config) -> Generator[None, Device, Device]:
    install_stand_in(config.options(Ascend310PSimulatorOptions), config.placement)
    return (yield)
