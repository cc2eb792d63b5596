"""Arguments that `serve` and `batch` share."""

from __future__ import annotations

from typing import Annotated

import typer

ServedNames = Annotated[
    list[str] | None,
    typer.Option(
        "--served-model-name",
        metavar="NAME",
        help="What requests call the model. Repeat it for several. Default: MODEL.",
    ),
]
