"""The runner's add-on that `simulate` loads: a stand-in `xlite._C` on the simulated Ascend chip.

Importing it does not import torch.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Literal

from pydantic import Field

from bedplate.plugin import Config, Device, Manifest, Options, hookimpl


class XliteSimulatorOptions(Options):
    version: Literal["rc0", "rc4", "installed"] = Field(
        default="rc0", description="Which 0.2.0 release it is. 'installed' leaves the real one."
    )
    lacks: str | None = Field(
        default=None, description="An attribute that this build does not have, such as qk_norm."
    )
    compiled_for: str | None = Field(
        default=None, description="A version of torch, such as 2.10. With any other it crashes."
    )


manifest = Manifest(contract=1, options=XliteSimulatorOptions)


def install_stand_in(options: XliteSimulatorOptions) -> None:
    """Make the next import of `xlite._C` give this build. Only using it needs the chip."""
    from bedplate_xlite.simulator.package import install_package

    if options.version != "installed":
        install_package(options.version, options.lacks, options.compiled_for)


@hookimpl(wrapper=True)
def bedplate_init_device(config: Config) -> Generator[None, Device, Device]:
    install_stand_in(config.options(XliteSimulatorOptions))
    return (yield)
