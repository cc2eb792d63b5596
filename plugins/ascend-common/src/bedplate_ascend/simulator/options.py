"""Which chip is simulated, and what is wrong with its machine."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import AfterValidator, ByteSize, Field

from bedplate_testing.simulation import SimulatorOptions

SocVersion = Annotated[
    int, Field(description="The chip: 200 to 205 are 310Ps, 220 to 225 A2s, 250 to 256 A3s.")
]


class AscendSimulatorOptions(SimulatorOptions):
    soc_version: SocVersion = 202
    cann: Literal["9.0", "9.1"] = Field(
        default="9.1", description="CANN's version. Attention with fixed-size masks needs 9.1."
    )
    hides_cann: bool = Field(default=False, description="CANN's version cannot be read.")
    leaky_mask: bool = Field(
        default=False, description="The fixed chunk mask slips when a context ends inside a tile."
    )
    nnal: bool = Field(default=True, description="Whether NNAL, which holds ATB, is installed.")
    neighbour: Annotated[ByteSize, AfterValidator(int)] = Field(
        default=ByteSize(0),
        validate_default=True,
        description="Memory of the chip that another process holds, such as 64MiB.",
    )
    neighbour_leaves: bool = Field(
        default=False, description="That process ends while memory is being profiled."
    )
