"""Add-on commands, written with public names alone."""

import asyncio
import json
from typing import Annotated

import typer

from bedplate import AsyncEngine, RequestError, SamplingParams
from bedplate.cli import EngineFlags


def count(model: str, text: str, flags: EngineFlags):
    """Count the tokens in a text."""
    with flags.start(model) as engine:
        print(len(engine.tokenize(text)), "of", engine.plan.max_model_len)


def complete(model: str, flags: EngineFlags, params: SamplingParams):
    async def answer(engine):
        async with engine:
            return await engine.generate("Hi", params)

    (output,) = asyncio.run(answer(flags.start(model, AsyncEngine)))
    print(output.text)


def echo(flags: EngineFlags):
    print(json.dumps({"settings": flags.settings, "options": flags.options}))


def clash(flags: EngineFlags, output: Annotated[str, typer.Option("-o")], seed: str = "none"):
    print(json.dumps([output, seed, flags.settings, flags.options]))


def refuse():
    raise RequestError("No [b]luck\x1b[2J.")


def misdeclared(value: "Undefined"):  # noqa: F821
    """It imports, but its parameters cannot be read."""


NOT_A_FUNCTION = 7
