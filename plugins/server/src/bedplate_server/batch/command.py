"""`bedplate batch`."""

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

from bedplate import AsyncEngine, SamplingParams, SettingsError
from bedplate.cli import EngineFlags, ModelChecksum
from bedplate_server.api.backend import Backend
from bedplate_server.api.errors import ApiError
from bedplate_server.arguments import ModelName, ServedNames
from bedplate_server.batch.input import InputFile
from bedplate_server.batch.lines import Line
from bedplate_server.batch.origin import Origin, decisive_settings, model_name
from bedplate_server.batch.output import OutputFile
from bedplate_server.batch.requests import Outcome, answer_line, log
from bedplate_server.batch.window import run_in_order

_INPUT = typer.Option("--input", "-i", metavar="FILE", help="The requests, as JSON Lines.")
_OUTPUT = typer.Option("--output", "-o", metavar="FILE", help="Where the records go.")
_RESUME = typer.Option("--resume", help="Keep the output's records, and run the other lines.")
_OVERWRITE = typer.Option("--overwrite", help="Replace the output if it exists.")

# Finished lines wait behind a long one, and meanwhile others must keep the engine busy.
_LINES_PER_SEQUENCE = 4
_MOST_ERRORS_SHOWN = 10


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
    with InputFile(input_path) as source:
        if output_path.exists() and output_path.samefile(input_path):
            raise SettingsError(f"The output {output_path} is the input. Name another file.")
        total, lines = source.count_lines(), source.lines()
        with OutputFile(output_path, model_name(model), may_exist=resume or overwrite) as output:
            if resume:
                output.keep_records(lines)
            first = next(lines, None)
            # Even a finished output is checked against the model, lest it pass for this one's.
            if first or output.origin:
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
    """Load the model, and begin the output if the model suits it."""
    checksum = ModelChecksum(model)
    engine = flags.start(model, AsyncEngine)
    try:
        plan = engine.plan
        origin = Origin(checksum.compute(plan.folder), decisive_settings(plan.config, defaults))
        source.check()
        output.begin(origin)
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
    bar = rich.progress.Progress(
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    )
    task = bar.add_task("", total=total, completed=output.num_records)

    def deliver(outcome: Outcome) -> None:
        source.check()
        output.append(outcome)
        bar.advance(task)
        if isinstance(outcome.reply, ApiError) and output.num_errors <= _MOST_ERRORS_SHOWN:
            log.warning(f"Line {outcome.line.number}: {outcome.reply}")

    async with engine:
        backend = Backend(engine, names, max_queue=None, is_one_caller=True)
        answer = partial(answer_line, backend, defaults=defaults.model_dump(exclude_unset=True))
        settings = engine.plan.config.settings
        width = settings.max_num_seqs * settings.data_parallel_size
        with bar:
            await run_in_order(lines, answer, deliver, _LINES_PER_SEQUENCE * width)
