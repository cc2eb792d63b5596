"""The workloads that engines are raced on, and the short trials that stand for each."""

from __future__ import annotations

from dataclasses import replace

from bedplate.builtin.commands.workloads import BATCH, DECODE, PREFILL, Workload

# Those of `bedplate bench`, shortened so that large models fit in an hour.
SHORT = (replace(DECODE, new_tokens=48), PREFILL, replace(BATCH, prompt_tokens=48, new_tokens=48))

# They have one shape, so one run gives both.
LONG_PREFILL = Workload("long-prefill", 1, 8192, 48, "prompt")
LONG_DECODE = replace(LONG_PREFILL, name="long-decode", counts="later")
LONG = (LONG_PREFILL, LONG_DECODE)

BY_NAME = {workload.name: workload for workload in (*SHORT, *LONG)}

_TRIAL_PROMPT_TOKENS = 1536
_TRIAL_NEW_TOKENS = 12


def shape(workload: Workload) -> tuple[int, int, int]:
    return workload.requests, workload.prompt_tokens, workload.new_tokens


def trial(workload: Workload) -> Workload:
    """Return a short workload that should rank an engine's settings as the whole one would."""
    new_tokens = min(workload.new_tokens, _TRIAL_NEW_TOKENS)
    prompt_tokens = min(workload.prompt_tokens, _TRIAL_PROMPT_TOKENS)
    if workload.counts == "output":
        # Its rate mixes prefill with decode, so their proportion must hold.
        prompt_tokens = workload.prompt_tokens * new_tokens // workload.new_tokens
    return replace(workload, prompt_tokens=prompt_tokens, new_tokens=new_tokens)


def warm_up(workload: Workload) -> Workload:
    """Return a workload that has an engine touch its buffers."""
    brief = trial(workload)
    return replace(brief, prompt_tokens=min(brief.prompt_tokens, 512), new_tokens=2)
