"""How long a stream stalls when another caller's long prompt arrives."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice, pairwise
from statistics import median

from bedplate import SamplingParams
from bedplate.builtin.commands.workloads import DECODE, PREFILL, format_spread
from benchmarks.contenders.process import Process
from benchmarks.contenders.serving import serve
from benchmarks.contenders.with_bedplate import Bedplate
from benchmarks.engines import launch_bedplate
from benchmarks.limits.check import Check, Finding, Rig, ratios
from benchmarks.models import SMALL, vocab_size

_LONG = replace(PREFILL, prompt_tokens=2000)
_QUIET_TOKENS = 32


class TwoCallers(Bedplate):
    """The engine's side of the measurement, in a process of its own."""

    def gaps(self, short: list[int], long: list[int]) -> tuple[list[float], list[float], float]:
        """Return a stream's gaps before and during a long prompt, and that prompt's seconds."""
        endless = SamplingParams(max_tokens=None, temperature=0, ignore_eos=True)
        with self._engine.stream(short, endless) as stream, ThreadPoolExecutor() as other:
            before = [time.perf_counter() for _ in islice(stream, _QUIET_TOKENS)]
            prefill, during = other.submit(self.time, [long], 1), before[-1:]
            for _ in stream:
                during.append(time.perf_counter())
                if prefill.done():
                    break
            # The token of the prompt's last step may not have been read yet.
            during += (time.perf_counter() for _ in islice(stream, 1))
        return _between(before), _between(during), prefill.result().first_token_seconds


def _between(times: list[float]) -> list[float]:
    return [later - sooner for sooner, later in pairwise(times)]


def measure(rig: Rig, model: str, width: int) -> list[Finding]:
    vocabulary = vocab_size(model)
    usual_ms, longest_ms, beside, alone = [], [], [], []
    launch = launch_bedplate(model, width, rig.threads, rig.kernels)
    with Process(replace(launch, module=__name__)) as engine:
        for number in range(rig.rounds):
            [short], [long] = (each.prompts(vocabulary, number) for each in (DECODE, _LONG))
            before, during, seconds = engine.call("gaps", short, long)
            usual_ms.append(1000 * median(before))
            longest_ms.append(1000 * max(during))
            beside.append(seconds)
            alone.append(engine.run(_LONG, vocabulary, seed=number).first_token_seconds)
    subject = f"Longest gap of a stream / its usual one, beside {_LONG.prompt_tokens:,} new tokens"
    detail = (
        f"{format_spread(longest_ms)} ms against {format_spread(usual_ms)}; "
        f"the prompt took {format_spread(beside)} s, and {format_spread(alone)} alone"
    )
    return [Finding(subject, ratios(longest_ms, usual_ms), 50, True, detail)]


CHECK = Check(measure, [SMALL], [16, 8, 4])

if __name__ == "__main__":
    serve(TwoCallers)
