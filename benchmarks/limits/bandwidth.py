"""How near decode comes to reading its weights as fast as memory allows."""

from __future__ import annotations

from dataclasses import replace

from bedplate.cli.workloads import DECODE, format_spread
from benchmarks.limits.check import Check, Finding, Rig, ratios
from benchmarks.models import LARGE, MEDIUM, vocab_size


def measure(rig: Rig, model: str, width: int) -> list[Finding]:
    vocabulary = vocab_size(model)
    achieved, possible = [], []
    with rig.start(model, width) as engine:
        # A step reads all of these only if the embedding table is also the head, as in SmolLM2.
        weights_gb = engine.call("weights_bytes") / 1e9
        engine.run(replace(DECODE, new_tokens=2), vocabulary, seed=-1)
        for number in range(rig.rounds):
            possible.append(rig.machine.bandwidth())
            achieved.append(weights_gb * DECODE.rate(engine.run(DECODE, vocabulary, seed=number)))
    detail = (
        f"{weights_gb * 1000:,.0f} MB at {format_spread(achieved)} GB/s, "
        f"of {format_spread(possible)}"
    )
    subject = "Decode's reading of weights / memory bandwidth"
    return [Finding(subject, ratios(achieved, possible), 0.85, False, detail)]


CHECK = Check(measure, [MEDIUM, LARGE], [16, 8])
