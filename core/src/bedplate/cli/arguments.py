"""Arguments that read the same in several built-in commands."""

from __future__ import annotations

from typing import Annotated

import typer

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")
]
SystemMessage = Annotated[
    str | None, typer.Option("--system", metavar="TEXT", help="The system message.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
