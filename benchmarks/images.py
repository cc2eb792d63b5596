"""A question about an image, beside transformers: the first token, decode, and a second question.

Each round has a new photo, as a JPEG file. The peer runs in the faster of two dtypes.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from bedplate.builtin.commands.workloads import format_spread
from bedplate_cpu.host import processor_name
from benchmarks.contenders.process import ContenderError, Launch, Process
from benchmarks.limits.check import ratios
from benchmarks.options import common_parser
from benchmarks.table import markdown_table

_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_PEER_DTYPES = ("float32", "bfloat16")
_QUESTIONS = "Describe this image.", "What is in its top left corner?"
_NEW_TOKENS = 33


def _write_photo(folder: str, seed: int, size: tuple[int, int]) -> str:
    colours = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    path = Path(folder, f"{seed}.jpg")
    Image.fromarray(colours).resize(size).save(path)
    return str(path)


def _race(model: str, threads: int, rounds: int) -> list[list[str]]:
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory())
        engines = {}
        for name in ("bedplate", *_PEER_DTYPES):
            keywords = {"model": model, "threads": threads, "engine": name}
            launch = Launch("benchmarks.contenders.with_images", keywords)
            engines[name] = stack.enter_context(Process(launch))
            engines[name].call("ask", _write_photo(folder, rounds, (512, 32)), _QUESTIONS[0], 2)
        waits: dict[str, list[float]] = {name: [] for name in engines}
        rates: dict[str, list[float]] = {name: [] for name in engines}
        again = []
        for number in range(rounds):
            photo = _write_photo(folder, number, (1024, 768))
            for name, engine in engines.items():
                first, rest = engine.call("ask", photo, _QUESTIONS[0], _NEW_TOKENS)
                waits[name].append(first)
                rates[name].append((_NEW_TOKENS - 1) / rest)
            again.append(engines["bedplate"].call("ask", photo, _QUESTIONS[1], 1)[0])
    soonest = min(_PEER_DTYPES, key=lambda name: median(waits[name]))
    fastest = max(_PEER_DTYPES, key=lambda name: median(rates[name]))
    wait, rate = waits["bedplate"], rates["bedplate"]
    rows = {
        f"Seconds to the first token, beside {soonest}": (
            wait,
            waits[soonest],
            ratios(waits[soonest], wait),
        ),
        f"Tokens per second after it, beside {fastest}": (
            rate,
            rates[fastest],
            ratios(rate, rates[fastest]),
        ),
        "Seconds for a second question, beside the first": (again, wait, ratios(wait, again)),
    }
    return [[name, *map(format_spread, figures)] for name, figures in rows.items()]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = common_parser(__doc__, has_widths=False)
    parser.set_defaults(models=[_MODEL])
    options = parser.parse_args(arguments)
    print(f"{processor_name()}, {options.threads} threads. Median (range).\n")
    for model in options.models:
        rows = _race(model, options.threads, options.rounds)
        print(markdown_table([model, "Bedplate", "Other", "Times as fast"], rows), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (ContenderError, OSError) as error:
        raise SystemExit(str(error)) from None
