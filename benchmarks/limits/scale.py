"""Whether the token rate holds up with ten times the requests."""

from __future__ import annotations

from dataclasses import replace

from bedplate.builtin.commands.workloads import BATCH, format_spread
from benchmarks.limits.check import Check, Finding, Rig, ratios
from benchmarks.models import SMALL, vocab_size

_CROWD = replace(BATCH, requests=10 * BATCH.requests)


def measure(rig: Rig, model: str, width: int) -> list[Finding]:
    vocabulary = vocab_size(model)
    few, many = [], []
    with rig.start(model, width) as engine:
        engine.run(replace(BATCH, new_tokens=2), vocabulary, seed=-1)
        for number in range(rig.rounds):
            few.append(BATCH.rate(engine.run(BATCH, vocabulary, seed=number)))
            many.append(_CROWD.rate(engine.run(_CROWD, vocabulary, seed=number)))
    subject = f"Token rate of {_CROWD.requests} requests / of {BATCH.requests}"
    detail = f"{format_spread(many)} tokens/s against {format_spread(few)}"
    return [Finding(subject, ratios(many, few), 1, False, detail)]


CHECK = Check(measure, [SMALL], [8])
