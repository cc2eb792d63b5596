"""Arguments that `serve` and `batch` share."""

from __future__ import annotations

from typing import Annotated

import typer

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face hub, a folder or a file.")
]
ServedNames = Annotated[
    list[str] | None,
    typer.Option(
        "--served-model-name",
        metavar="NAME",
        help="What requests call the model. Repeat it for several. Default: MODEL.",
    ),
]
