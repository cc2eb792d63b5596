"""`bedplate save`: a model as the device packs it, in a folder that loads quickly."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from bedplate import check_save_path
from bedplate.builtin.commands.calibration import calibration_texts, read_text
from bedplate.cli import EngineFlags, ModelName, note, showing_progress


def save(
    model: ModelName,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The folder to make.")],
    *,
    pattern: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Names the parts. Default: model-rank-{rank}-part-{part}.safetensors.",
        ),
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Most bytes in a part. Default: 2GiB.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a saved checkpoint that is there.")
    ] = False,
    calibrate: Annotated[
        bool,
        typer.Option(
            "--calibrate", help="Round int4 or int6 better, on text that the model writes."
        ),
    ] = False,
    calibration_text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Calibrate on this text instead.")
    ] = None,
    flags: EngineFlags,
) -> None:
    """Load a model, quantise it if asked to, and write it as a saved checkpoint."""
    target = check_save_path(folder, pattern, max_size, overwrite=overwrite)  # before the long load
    text = None if calibration_text is None else read_text(calibration_text)
    flags = flags.with_defaults(warm_up=False)
    with flags.start(model) as engine, showing_progress() as progress:
        texts = calibration_texts(engine, text, progress) if calibrate or text else None
        engine.save_sharded_state(
            target, pattern, max_size, overwrite=overwrite, calibration=texts, progress=progress
        )
    note(f"Saved {target}")
