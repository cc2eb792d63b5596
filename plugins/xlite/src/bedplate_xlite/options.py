"""The runner's own options."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from bedplate.plugin import Options


class XliteOptions(Options):
    mode: Literal["decode-only", "full"] = Field(
        "decode-only", description="Whether Xlite also runs the steps that hold prompts."
    )
    torch: str = Field(
        "2.10",
        pattern=r"^\d+\.\d+$",
        description="The release of torch that the installed Xlite was compiled against.",
    )
