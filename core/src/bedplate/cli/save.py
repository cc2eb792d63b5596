"""`bedplate save`: a model as the device packs it, in a folder that loads quickly."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

import typer

from bedplate.checkpoint.saved import DEFAULT_PATTERN
from bedplate.cli.arguments import ModelName
from bedplate.cli.engine_flags import EngineFlags, terminal_progress
from bedplate.cli.terminal import note
from bedplate.engine.saving import check_save


def save(
    model: ModelName,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The folder to make.")],
    *,
    pattern: Annotated[
        str, typer.Option(metavar="NAME", help="Names the parts, by {rank} and {part}.")
    ] = DEFAULT_PATTERN,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Most bytes in a part. Default: 2GiB.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a sharded checkpoint that is there.")
    ] = False,
    flags: EngineFlags,
) -> None:
    """Load a model, and save it as a sharded checkpoint, quantised if it was asked to be."""
    target = check_save(folder, pattern, max_size, overwrite).target  # before the long load
    flags = replace(flags, settings={"warm_up": False, **flags.settings})
    with flags.start(model) as engine, terminal_progress() as progress:
        engine.save_sharded_state(target, pattern, max_size, overwrite=overwrite, progress=progress)
    note(f"Saved {target}")
