"""The most memory that the process ever holds, loading included."""

from __future__ import annotations

from dataclasses import replace

from bedplate.builtin.commands.workloads import PREFILL
from benchmarks.limits.check import Check, Finding, Rig
from benchmarks.models import LARGE, vocab_size

_ALLOWANCE_MB = 700
_REQUEST = replace(PREFILL, new_tokens=16)


def measure(rig: Rig, model: str, width: int) -> list[Finding]:
    with rig.start(model, width) as engine:
        engine.run(_REQUEST, vocab_size(model), seed=0)
        weights_mb = engine.call("weights_bytes") / 1e6
        cache_mb = engine.call("cache_bytes", _REQUEST.prompt_tokens + _REQUEST.new_tokens) / 1e6
        peak_mb = engine.call("peak_resident_bytes") / 1e6
    subject = f"Peak resident memory / (weights + cache in use + {_ALLOWANCE_MB} MB)"
    detail = (
        f"{peak_mb:,.0f} MB: weights {weights_mb:,.0f}, cache {cache_mb:,.0f}, "
        f"all else {peak_mb - weights_mb - cache_mb:,.0f}"
    )
    return [Finding(subject, [peak_mb / (weights_mb + cache_mb + _ALLOWANCE_MB)], 1, True, detail)]


CHECK = Check(measure, [LARGE], [16, 8, 4])
