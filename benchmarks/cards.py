"""What a step costs on each simulated card, counted by its stand-in. Nothing here is timed."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from bedplate import Engine, SamplingParams
from bedplate.plugin import FEATURES, Manifest, Runner, Sampled, Step, hookimpl
from benchmarks.table import markdown_row, markdown_table

_SEQUENCES, _PROMPT_TOKENS, _VOCABULARY = 4, 200, 8192
_SIZES = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
_MODELS: Mapping[str, tuple[str, Mapping[str, Any]]] = {
    "dense": ("llama", {}),
    "experts": (
        "qwen3_moe",
        {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    ),
    "hybrid": ("qwen3_5_text", {"linear_num_key_heads": 2, "linear_num_value_heads": 4}),
}


class Case(NamedTuple):
    label: str
    model: str
    settings: Mapping[str, Any]


_CASES = (
    *(Case("`hpu`", model, {"device": "hpu"}) for model in _MODELS),
    Case("`hpu`, lazy", "dense", {"device": "hpu", "options": {"hpu.mode": "lazy"}}),
    Case("`npu310p`", "dense", {"device": "npu310p"}),
    Case("`npu310p`, eager", "dense", {"device": "npu310p", "enforce_eager": True}),
)


def counting() -> object:
    """Return an add-on that gives the stand-in's totals as counters. A worker can unpickle it."""

    class Counting(Runner):
        def sample(self, step: Step) -> Sampled:
            return self.inner.sample(step)

        def counters(self) -> Mapping[str, int]:
            from torch._dynamo.utils import counters

            from bedplate_testing.simulation import active_device

            device = active_device()
            assert device
            traces = counters["stats"]["unique_graphs"]
            return {**self.inner.counters(), **asdict(device.traffic), "traces": traces}

    class AddOn:
        manifest = Manifest(contract=1, features=frozenset(FEATURES))

        @hookimpl
        def bedplate_wrap_graph(self, runner: Runner) -> Runner:
            return Counting(runner)

    return AddOn()


def write_model(name: str, folder: Path) -> Path:
    import torch
    import transformers

    family, sizes = _MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / name)
    return folder / name


def count(engine: Engine, prompts: Sequence[Sequence[int]], new_tokens: int) -> dict[str, int]:
    """Return what the prompts cost when they run for the second time, and nothing compiles."""
    params = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
    engine.generate(prompts, params.model_copy(update={"cache_salt": f"first {new_tokens}"}))
    before = engine.stats().counters
    engine.generate(prompts, params.model_copy(update={"cache_salt": f"second {new_tokens}"}))
    return {name: total - before.get(name, 0) for name, total in engine.stats().counters.items()}


def measure(case: Case, folder: Path) -> Iterator[tuple[str, Mapping[str, int]]]:
    prompts = [
        [(7 * first + index * index) % _VOCABULARY for index in range(_PROMPT_TOKENS)]
        for first in range(_SEQUENCES)
    ]
    limits: dict[str, Any] = {
        "max_model_len": 256,
        "max_num_seqs": 32,
        "kv_cache_memory_bytes": "64MiB",
    }
    with Engine(
        folder, simulate=True, plugins=[counting()], warm_up=False, **limits, **case.settings
    ) as engine:
        yield "prompt", count(engine, [prompts[0][::-1]], 1)
        alone, with_decode = count(engine, prompts, 1), count(engine, prompts, 2)
        yield "decode", {name: with_decode[name] - alone[name] for name in alone}


def count_traces(folder: Path) -> str:
    limits: dict[str, Any] = {
        "max_model_len": 512,
        "max_num_seqs": 8,
        "kv_cache_memory_bytes": "64MiB",
    }
    with Engine(folder, device="hpu", simulate=True, plugins=[counting()], **limits) as engine:
        return f"{engine.stats().counters['traces']} traces for {engine.plan.facts['shapes']}"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    header = ["Simulated device", "Model", "Step", "Launches", "MB moved", "Bytes to the host"]
    with TemporaryDirectory() as scratch:
        folders = {name: write_model(name, Path(scratch)) for name in _MODELS}
        print(markdown_table(header, []), flush=True)
        for case in _CASES:
            for step, totals in measure(case, folders[case.model]):
                moved, sent = f"{totals['moved_bytes'] / 1e6:.1f}", f"{totals['host_bytes']:,}"
                cells = case.label, case.model, step, totals["launches"], moved, sent
                print(markdown_row(cells), flush=True)
        print(f"\nWarming `hpu` up takes {count_traces(folders['dense'])}.")


if __name__ == "__main__":
    main()
