"""Each family beside llama.cpp and transformers, and embeddings beside sentence-transformers.

The last two are those that the tests use, in this environment.
"""

from __future__ import annotations

import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np

from bedplate.builtin.commands.workloads import DECODE, format_spread
from bedplate_cpu.host import processor_name
from benchmarks.contenders.process import SETTLE_S, ContenderError, Launch, Process
from benchmarks.engines import launch_bedplate
from benchmarks.limits.check import ratios
from benchmarks.models import TEXT
from benchmarks.options import common_parser
from benchmarks.peers import llama_cpp
from benchmarks.peers.store import checkpoint
from benchmarks.random_models import SHAPES, VOCAB_SIZE, random_gguf, random_model
from benchmarks.table import markdown_row, markdown_table

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_LLAMA_CPP = "llama.cpp"
_DECODE = replace(DECODE, new_tokens=33)


def _row(subject: str, ours: Sequence[float], peers: Mapping[str, Sequence[float]]) -> list[str]:
    name = max(peers, key=lambda name: median(peers[name]))
    spreads = map(format_spread, (ours, peers[name], ratios(ours, peers[name])))
    return [subject, *spreads, name]


def _race_decoders(
    family: str, threads: int, kernels: str | None, rounds: int
) -> Iterator[list[str]]:
    folder = str(random_model(family))
    launches = {"ours": launch_bedplate(folder, 16, threads, kernels)}
    keywords = {"model": str(random_gguf(family)), "threads": threads, "flash_attention": True}
    module = "benchmarks.contenders.with_llama_cpp"
    launches[_LLAMA_CPP] = Launch(module, keywords, llama_cpp.python(), llama_cpp.library())
    for dtype in ("float32", "bfloat16"):
        keywords = {"model": folder, "threads": threads, "dtype": dtype}
        launches[f"transformers, {dtype}"] = Launch(
            "benchmarks.contenders.with_transformers", keywords
        )
    with ExitStack() as stack:
        engines = {name: stack.enter_context(Process(each)) for name, each in launches.items()}
        for engine in engines.values():
            engine.time([[1, 2, 3]], 2)
        rates: dict[str, list[float]] = {name: [] for name in engines}
        for number in range(rounds):
            for name, engine in engines.items():
                rates[name].append(_DECODE.rate(engine.run(_DECODE, VOCAB_SIZE, number)))
    subject, ours = f"{family}, decode, tokens/s", rates.pop("ours")
    yield _row(subject, ours, {_LLAMA_CPP: rates.pop(_LLAMA_CPP)})
    yield _row(subject, ours, rates)


def _race_encoders(threads: int, kernels: str | None, rounds: int) -> Iterator[list[str]]:
    draws, words = random.Random(0), TEXT.split()
    starts = [draws.randrange(len(words) - 160) for _ in range(256)]
    texts = [" ".join(words[start : start + round(5 * 32 ** draws.random())]) for start in starts]
    folder = str(checkpoint(_ENCODER))
    dtypes = ("float32", "float16")
    launches = {
        dtype: launch_bedplate(folder, 16, threads, kernels, dtype=dtype) for dtype in dtypes
    }
    for size in (8, 32):
        keywords = {"model": folder, "threads": threads, "batch_size": size}
        module = "benchmarks.contenders.with_sentence_transformers"
        launches[f"batches of {size}"] = Launch(module, keywords)
    rates: dict[str, list[float]] = {name: [] for name in launches}
    with ExitStack() as stack:
        engines = {name: stack.enter_context(Process(each)) for name, each in launches.items()}
        vectors = {name: np.array(each.call("embed", texts)[1]) for name, each in engines.items()}
        for _ in range(rounds):
            for name, engine in engines.items():
                time.sleep(SETTLE_S)
                rates[name].append(len(texts) / engine.call("embed", texts)[0])
    for dtype, ours in [(dtype, rates.pop(dtype)) for dtype in dtypes]:
        cosine = (vectors[dtype] * vectors["batches of 32"]).sum(axis=1).min()
        yield _row(f"all-MiniLM-L6-v2 in {dtype} (least cosine {cosine:.6f}), texts/s", ours, rates)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = common_parser(__doc__)
    parser.set_defaults(models=[*SHAPES, _ENCODER])
    options = parser.parse_args(arguments)
    for model in set(options.models) - {*SHAPES, _ENCODER}:
        parser.error(f"{model} is not one of {', '.join(SHAPES)} and {_ENCODER}")
    print(f"{processor_name()}, {options.threads} threads. Median (range).\n")
    print(markdown_table(["Measure", "Bedplate", "Peer", "Ratio", "Which peer"], []), flush=True)
    for model in options.models:
        race = _race_encoders if model == _ENCODER else partial(_race_decoders, model)
        for row in race(options.threads, options.kernels, options.rounds):
            print(markdown_row(row), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (ContenderError, OSError) as error:
        raise SystemExit(str(error)) from None
