"""What a draft model gains on code and on prose, and costs when it is mostly wrong."""

from __future__ import annotations

from benchmarks.limits.check import Check, Finding, Rig
from benchmarks.limits.speculation import Task, race
from benchmarks.models import LARGE, SMALL

_CODE = "Write a Python class for a binary search tree, with insert, search and delete."
_PROSE = "Write a long story about a lighthouse keeper who finds a map."
_RARE = "Kirjoita pitkä tarina majakanvartijasta, joka löytää kartan."
_DRAFTS = {
    "135M": ({"draft.model": SMALL}, (1.5, 1.2, 0.95)),
    "its own 4 bits": ({}, (0.95, 0.95, 0.95)),
}


def measure(rig: Rig, model: str, width: int) -> list[Finding]:
    findings = []
    for name, (options, bars) in _DRAFTS.items():
        messages = {"code": _CODE, "prose": _PROSE, "Finnish": _RARE}
        tasks = [
            Task(f"{subject}, drafted by {name}", message, bar)
            for (subject, message), bar in zip(messages.items(), bars, strict=True)
        ]
        findings += race(rig, model, width, tasks, speculative="draft", options=options)
    return findings


CHECK = Check(measure, [LARGE], [16])
