"""What prompt lookup gains when the answer copies the prompt, and costs when it does not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from bedplate.builtin.commands.workloads import DECODE, format_spread
from benchmarks.limits.check import Check, Finding, Rig, ratios
from benchmarks.models import MEDIUM, TEXT


class Task(NamedTuple):
    name: str
    message: str
    bar: float


_PASSAGE = "\n\n".join(TEXT.split("\n\n")[:2])
_TASKS = [
    Task("copying", f"Repeat the following text exactly, word for word.\n\n{_PASSAGE}", 1.5),
    Task("not copying", "Write a long story about a lighthouse keeper who finds a map.", 0.95),
]


def measure(rig: Rig, model: str, width: int) -> list[Finding]:
    return race(rig, model, width, _TASKS, speculative="ngram")


def race(rig: Rig, model: str, width: int, tasks: Sequence[Task], **settings: Any) -> list[Finding]:
    """Compare decoding under these settings with plain decoding."""
    findings = []
    with rig.start(model, width) as plain, rig.start(model, width, **settings) as drafting:
        for task, message, bar in tasks:
            prompts = [plain.call("chat_prompt", message)]
            workload = replace(DECODE, prompt_tokens=len(prompts[0]))
            for engine in plain, drafting:
                engine.time(prompts, 2)
            before = drafting.call("drafts")
            without, with_it = [], []
            for _ in range(rig.rounds):
                without.append(workload.rate(plain.time(prompts, workload.new_tokens)))
                with_it.append(workload.rate(drafting.time(prompts, workload.new_tokens)))
            after = drafting.call("drafts")
            drafted, accepted = (new - old for new, old in zip(after, before, strict=True))
            detail = (
                f"{format_spread(with_it)} tokens/s against {format_spread(without)}; "
                f"{accepted} of {drafted} drafted tokens accepted"
            )
            subject = f"Decode with speculation / without, {task}"
            findings.append(Finding(subject, ratios(with_it, without), bar, False, detail))
    return findings


CHECK = Check(measure, [MEDIUM], [16, 8])
