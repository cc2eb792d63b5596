"""How evenly each kernel would share its work among many threads. It is counted, not timed.

A figure is the busiest thread's work over the mean, in the step's least even call of that kernel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from bedplate import Engine
from bedplate.builtin.commands.workloads import BATCH, DECODE, PREFILL, time_requests
from bedplate.plugin import Runner, hookimpl
from benchmarks.models import LARGE, short_name, vocab_size
from benchmarks.options import common_parser
from benchmarks.table import markdown_table

_WORKLOADS = replace(DECODE, new_tokens=2), PREFILL, replace(BATCH, prompt_tokens=16, new_tokens=2)


class _Tap:
    runner: Runner

    @hookimpl
    def bedplate_wrap_graph(self, runner: Runner) -> None:
        self.runner = runner


def count(model: str, threads: int) -> dict[str, dict[str, float]]:
    """Return the imbalance of each kernel, in the last step of each workload."""
    found: dict[str, dict[str, float]] = defaultdict(dict)
    tap, options = _Tap(), {"cpu.threads": threads}
    with Engine(model, device="cpu", quantization="int8", options=options, plugins=[tap]) as engine:
        executor = vars(tap.runner.model.ops)["executor"]
        for workload in _WORKLOADS:
            executor.start_timing(10**6, deals_items=True)
            time_requests(engine, workload.prompts(vocab_size(model), 0), workload.new_tokens)
            calls = executor.stop_timing()
            last_step = max(i for i, (name, *_) in enumerate(calls) if name == "embed")
            for name, _, _, imbalance in calls[last_step:]:
                found[name][workload.name] = max(imbalance, found[name].get(workload.name, 1))
    return found


def main(arguments: Sequence[str] | None = None) -> None:
    parser = common_parser(__doc__, has_widths=False)
    parser.set_defaults(models=[LARGE], threads=64)
    options = parser.parse_args(arguments)
    names = [workload.name for workload in _WORKLOADS]
    for model in options.models:
        rows = [
            [kernel, *(f"{figures[name]:.2f}" for name in names)]
            for kernel, figures in count(model, options.threads).items()
        ]
        print(markdown_table([f"{short_name(model)}, {options.threads} threads", *names], rows))


if __name__ == "__main__":
    main()
