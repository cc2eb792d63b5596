"""The add-on that `simulate` loads: a stand-in `torch_npu` on a simulated Ascend 910B3, an A2.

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


class A2SimulatorOptions(AscendSimulatorOptions):
    soc_version: SocVersion = 223


manifest = Manifest(contract=1, options=A2SimulatorOptions)


@hookimpl
def bedplate_environment() -> dict[str, str]:
    return ENVIRONMENT


@hookimpl(wrapper=True)
def bedplate_init_device(config: Config) -> Generator[None, Device, Device]:
    install_stand_in(config.options(A2SimulatorOptions), config.placement)
    return (yield)
