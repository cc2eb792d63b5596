"""The `bedplate batch` command."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated

import rich.progress
import typer
from rich.console import Console

from bedplate import AsyncEngine, ModelChecksum, SamplingParams, SettingsError
from bedplate.cli import EngineFlags, ModelName
from bedplate_server.api.backend import Backend, Services, check_adapter_names
from bedplate_server.api.errors import ApiError
from bedplate_server.arguments import ServedNames
from bedplate_server.batch.input import InputFile, Line
from bedplate_server.batch.output import OutputFile
from bedplate_server.batch.provenance import Provenance, model_name, result_settings
from bedplate_server.batch.requests import LineResult, answer_line, log, run_in_order

_INPUT = typer.Option("--input", "-i", metavar="FILE", help="The requests, as JSON Lines.")
_OUTPUT = typer.Option("--output", "-o", metavar="FILE", help="Where the records go.")
_RESUME = typer.Option("--resume", help="Keep the output's records, and run the other lines.")
_OVERWRITE = typer.Option("--overwrite", help="Replace the output if it exists.")

# Records are written in order, so finished lines wait behind a slow one. Extra open lines keep the
# engine busy meanwhile.
_LINES_PER_SEQUENCE = 4
_MAX_ERRORS_SHOWN = 10


def batch(
    model: ModelName,
    *,
    input_path: Annotated[Path, _INPUT],
    output_path: Annotated[Path, _OUTPUT],
    resume: Annotated[bool, _RESUME] = False,
    overwrite: Annotated[bool, _OVERWRITE] = False,
    names: ServedNames = None,
    defaults: SamplingParams,
    flags: EngineFlags,
) -> None:
    """Answer a file of requests. The sampling flags are defaults, which a line may override."""
    if resume and overwrite:
        raise SettingsError("--resume keeps the output, and --overwrite drops it. Choose one.")
    check_adapter_names(flags.adapters, names or [model])
    with InputFile(input_path) as source:
        if output_path.exists() and output_path.samefile(input_path):
            raise SettingsError(f"The output {output_path} is the input. Name another file.")
        total, lines = source.count_lines(), source.lines()
        with OutputFile(output_path, model_name(model), may_exist=resume or overwrite) as output:
            if resume:
                output.keep_records(lines)
            first = next(lines, None)
            # Check even a finished output against the model, or another model's could pass for this
            # one's.
            if first or output.provenance:
                engine = _start(model, flags, defaults, source, output)
                rest = chain([first] if first else [], lines)
                asyncio.run(_run(engine, names or [model], defaults, rest, total, source, output))
            else:
                output.begin(None)
            source.check_at_end()
    print(
        f"Records in {output_path}: {output.num_records}. Errors among them: {output.num_errors}.",
        file=sys.stderr,
    )
    if output.num_errors:
        raise typer.Exit(1)


def _start(
    model: str, flags: EngineFlags, defaults: SamplingParams, source: InputFile, output: OutputFile
) -> AsyncEngine:
    """Load the model, check that any kept records came from it, and start writing the output."""
    checksum = ModelChecksum(model)
    engine = flags.start(model, AsyncEngine)
    try:
        plan = engine.plan
        provenance = Provenance(
            checksum.compute(plan.folder, plan.files),
            result_settings(plan.config, defaults, engine.adapters),
        )
        source.check()
        output.begin(provenance)
    except BaseException:
        asyncio.run(engine.close())
        raise
    return engine


async def _run(
    engine: AsyncEngine,
    names: Sequence[str],
    defaults: SamplingParams,
    lines: Iterator[Line],
    total: int | None,
    source: InputFile,
    output: OutputFile,
) -> None:
    """Run the remaining lines and append their records, with a progress bar."""
    bar = rich.progress.Progress(
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    )
    task = bar.add_task("", total=total, completed=output.num_records)

    def deliver(result: LineResult) -> None:
        source.check()
        output.append(result)
        bar.advance(task)
        if isinstance(result.reply, ApiError) and output.num_errors <= _MAX_ERRORS_SHOWN:
            log.warning(f"Line {result.line.number}: {result.reply}")

    async with engine:
        backend = Backend(engine, names, Services(is_one_caller=True))
        answer = partial(answer_line, backend, defaults=defaults.model_dump(exclude_unset=True))
        settings = engine.plan.config.settings
        width = settings.max_num_seqs * settings.data_parallel_size
        with bar:
            await run_in_order(lines, answer, deliver, _LINES_PER_SEQUENCE * width)
