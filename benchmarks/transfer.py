"""A decoder's time to its first token: with the prompt from NIXL, from a folder, or recomputed."""

from __future__ import annotations

import random
import time
from argparse import ArgumentParser
from collections.abc import Mapping
from contextlib import ExitStack
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from bedplate import Engine, SamplingParams
from bedplate_cpu.host import processor_name
from benchmarks.models import SMALL, vocab_size
from benchmarks.table import markdown_table

_ALONE = "Recomputed"
_PREFILL = SamplingParams(max_tokens=1)
_DECODE = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)


def _first_token_s(engine: Engine, prompt: list[int]) -> float:
    start = time.perf_counter()
    [output] = engine.generate(prompt, _PREFILL)
    elapsed_s = time.perf_counter() - start
    settings = engine.plan.config.settings
    is_fed = len(prompt) - output.num_cached_tokens <= settings.block_size
    if settings.kv_connector and not is_fed:
        raise SystemExit(f"{settings.kv_connector} gave only {output.num_cached_tokens} tokens.")
    return elapsed_s


def _round(
    producers: Mapping[str, Engine], decoders: Mapping[str, Engine], prompt: list[int]
) -> dict[str, float]:
    """Time each decoder on a prompt that only the producers have seen, and compare their tokens."""
    for producer in producers.values():
        producer.generate(prompt, _PREFILL)
    names = random.sample(list(decoders), len(decoders))
    times = {name: _first_token_s(decoders[name], prompt) for name in names}
    # Each now decodes from the blocks that it has just got, which its prefix cache has kept.
    tokens = {name: decoders[name].generate(prompt, _DECODE)[0].token_ids for name in names}
    if any(each != tokens[_ALONE] for each in tokens.values()):
        raise SystemExit(f"The tokens differ, after a prompt of {len(prompt)}: {tokens}")
    return times


def _cell(rounds: list[dict[str, float]], name: str) -> str:
    text = f"{1000 * median(each[name] for each in rounds):,.0f} ms"
    if name == _ALONE:
        return text
    return f"{text} ({median(each[_ALONE] / each[name] for each in rounds):.1f}×)"


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512, 2048])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model, vocabulary, rows = arguments.model, range(vocab_size(arguments.model)), []
    with TemporaryDirectory() as folder, ExitStack() as stack:

        def start(connector: str | None, **options: Any) -> Engine:
            engine = Engine(
                model,
                executor="mp",  # A process each, as between two servers.
                max_model_len=max(arguments.lengths) + 16,
                kv_connector=connector,
                options={f"{connector}.{name}": value for name, value in options.items()},
            )
            return stack.enter_context(engine)

        producers = {
            "NIXL": start("nixl", port=0),
            "Folder": start("folder", path=folder, role="producer"),
        }
        decoders = {
            _ALONE: start(None),
            "Folder": start("folder", path=folder, role="consumer"),
            "NIXL": start("nixl", peers=producers["NIXL"].plan.kv_handshakes[0, 0]["address"]),
        }
        _round(producers, decoders, random.choices(vocabulary, k=min(arguments.lengths)))
        for length in arguments.lengths:
            prompts = [random.choices(vocabulary, k=length) for _ in range(arguments.rounds)]
            rounds = [_round(producers, decoders, prompt) for prompt in prompts]
            rows.append([f"{length:,}", *(_cell(rounds, name) for name in decoders)])
    print(f"{model} on {processor_name()}, medians of {arguments.rounds}. The tokens were equal.\n")
    print(markdown_table(["Prompt tokens", *decoders], rows))


if __name__ == "__main__":
    main()
