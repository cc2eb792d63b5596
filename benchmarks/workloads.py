"""The workloads of `bedplate bench`, the long ones, and the short trials that stand for each."""

from __future__ import annotations

from dataclasses import replace

from bedplate.cli.workloads import WORKLOADS, Workload

# They have one shape, so one run gives both.
LONG_PREFILL = Workload("long-prefill", 1, 4096, 64, "prompt")
LONG_DECODE = replace(LONG_PREFILL, name="long-decode", counts="later")
LONG = (LONG_PREFILL, LONG_DECODE)

BY_NAME = {workload.name: workload for workload in (*WORKLOADS, *LONG)}

_TRIAL_PROMPT_TOKENS = 1024  # of all requests together
_TRIAL_NEW_TOKENS = 24


def shape(workload: Workload) -> tuple[int, int, int]:
    return workload.requests, workload.prompt_tokens, workload.new_tokens


def trial(workload: Workload, share: float = 1) -> Workload:
    """Return a short workload that should rank an engine's settings as the whole one would."""
    new_tokens = min(workload.new_tokens, _TRIAL_NEW_TOKENS)
    prompt_tokens = min(workload.prompt_tokens, _TRIAL_PROMPT_TOKENS // workload.requests)
    if workload.counts == "output":
        # Its rate mixes prefill with decode, so their proportion must hold.
        prompt_tokens = workload.prompt_tokens * new_tokens // workload.new_tokens
    return replace(
        workload,
        prompt_tokens=max(1, int(prompt_tokens * share)),
        new_tokens=min(new_tokens, max(2, int(new_tokens * share))),
    )
