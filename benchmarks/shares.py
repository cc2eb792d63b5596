"""Where the time of each workload's steps goes, from the engine's own trace."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from bedplate import Engine
from bedplate.builtin.commands.workloads import WORKLOADS, Workload, time_requests
from benchmarks.models import MEDIUM, QUANTIZATIONS, short_name, vocab_size
from benchmarks.options import common_parser
from benchmarks.table import markdown_table

_LINEAR = "Linear layers, with the norms, rounding and activations folded into them"
_ATTENTION = "Attention, and writing the cache"
_OTHER = "Other kernels"
_PYTHON = "Python: scheduling, preparing, sampling, detokenising"
_PARTS = {"linear": _LINEAR, "attention": _ATTENTION, "store_kv": _ATTENTION}


def measure(engine: Engine, workload: Workload, vocabulary: int) -> dict[str, float]:
    """A kernel's time includes the wait for the slower thread."""
    with TemporaryDirectory() as folder:
        engine.start_profile(Path(folder))
        time_requests(engine, workload.prompts(vocabulary, seed=0), workload.new_tokens)
        events = json.loads(engine.stop_profile().read_bytes())["traceEvents"]
    steps = [event for event in events if event.get("cat") == "engine" and event["name"] == "step"]
    steps = steps[1:] if workload.counts == "later" else steps
    spent: Counter[str] = Counter()
    for event in events:
        if event.get("cat") == "kernel" and event["ts"] >= steps[0]["ts"]:
            spent[_PARTS.get(event["name"].split()[0], _OTHER)] += event["dur"]
    total = sum(step["dur"] for step in steps)
    spent[_PYTHON] = total - spent.total()
    return {part: spent[part] / total for part in (_LINEAR, _ATTENTION, _OTHER, _PYTHON)}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = common_parser(__doc__)
    parser.set_defaults(models=[MEDIUM], widths=[8])
    chosen = parser.parse_args(arguments)
    options = {"cpu.threads": chosen.threads, "cpu.kernels": chosen.kernels or "auto"}
    for model, width in product(chosen.models, chosen.widths):
        with Engine(
            model,
            device="cpu",
            options=options,
            quantization=QUANTIZATIONS[width],
            enable_prefix_caching=False,
        ) as engine:
            shares = [measure(engine, workload, vocab_size(model)) for workload in WORKLOADS]
        rows = [[part, *(f"{each[part]:.0%}" for each in shares)] for part in shares[0]]
        header = [f"{short_name(model)}, {width} bits", *(each.name for each in WORKLOADS)]
        print(markdown_table(header, rows), flush=True)


if __name__ == "__main__":
    main()
