"""The options that every simulator has."""

from __future__ import annotations

from typing import Annotated

from pydantic import AfterValidator, ByteSize, Field

from bedplate.plugin import Options


class SimulatorOptions(Options):
    """Name a subclass in the simulator's `Manifest`. Users set `-o simulator.memory=256MiB`."""

    memory: Annotated[ByteSize, Field(ge=1), AfterValidator(int)] = Field(
        default=ByteSize(2 << 30),
        validate_default=True,
        description="Memory of the simulated card, such as 512MiB.",
    )
    busy: bool = Field(default=False, description="Pretend that another process holds the card.")
