"""`bedplate embed`: a vector for each text."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import islice
from typing import Annotated

import typer

from bedplate import Engine, RequestError
from bedplate.cli import EngineFlags, ModelName, read_lines, write_json

_TEXTS_AT_ONCE = 256


def embed(
    model: ModelName,
    texts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TEXT]...", help="Leave them out to take each line of stdin."),
    ] = None,
    *,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Cut a text that is longer than the context.")
    ] = False,
    prompt_name: Annotated[
        str | None, typer.Option(help="One of the model's prompts to put first, such as query.")
    ] = None,
    dimensions: Annotated[int | None, typer.Option(help="Cut the vectors to this size.")] = None,
    flags: EngineFlags,
) -> None:
    """Print a line of JSON for each text, with its embedding."""
    texts = None if texts == ["-"] else texts
    if not texts and sys.stdin.isatty():
        raise RequestError("Give at least one TEXT, or pipe in a text on each line.")
    named = ((f"Text {n}", text) for n, text in enumerate(texts, 1)) if texts else _from_stdin()
    some = list(islice(named, _TEXTS_AT_ONCE))
    if not some:
        raise RequestError("There is no text on stdin. Put one on each line.")
    with flags.start(model) as engine:
        while some:
            prompts = [_encode(engine, name, text, truncate, prompt_name) for name, text in some]
            vectors = engine.embed(prompts, prompt_name=prompt_name, dimensions=dimensions)
            for (_, text), prompt, vector in zip(some, prompts, vectors.tolist(), strict=True):
                write_json({"text": text, "tokens": len(prompt), "embedding": vector})
            some = list(islice(named, _TEXTS_AT_ONCE))


def _from_stdin() -> Iterator[tuple[str, str]]:
    lines = enumerate(read_lines(), 1)
    return ((f"Line {number}", line.strip()) for number, line in lines if line.strip())


def _encode(
    engine: Engine, name: str, text: str, truncate: bool, prompt_name: str | None
) -> list[int]:
    try:
        return engine.embedding_prompts(text, truncate=truncate, prompt_name=prompt_name)[0]
    except RequestError as error:
        if error.param == "inputs":
            error.args = (f"{name}: {error}",)
        raise
