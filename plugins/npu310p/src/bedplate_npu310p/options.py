"""The plugin's own options."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from bedplate_ascend.options import AscendOptions


class Npu310pOptions(AscendOptions):
    workspace_share: float = Field(
        0.5,
        ge=0,
        lt=1,
        description="Share of the spare memory that is kept for kernels and graphs.",
    )
    masks: Literal["auto", "fixed", "tiled"] = Field(
        "auto", description="Attention masks. 'auto' takes the fixed ones from CANN 9.1 on."
    )
    rc_mode: bool | None = Field(
        None, description="The chip shares the host's memory. Default: if it is on no PCI card."
    )
