"""A contender's side of the protocol. It needs only the standard library."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from typing import TypeAlias

Generate: TypeAlias = Callable[[list[list[int]], int], list[list[int]]]
"""Greedily continues each prompt by exactly this many tokens, and returns the new ones."""


def serve(load: Callable[[str, str, int], Generate]) -> None:
    """Load the model, format and thread count in argv, then time each request on stdin."""
    # Whatever an engine prints must not be taken for a reply.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    model, variant, threads = sys.argv[1:]
    generate = load(model, variant, int(threads))
    for line in sys.stdin:
        prompts, new_tokens = json.loads(line)
        started = time.perf_counter()
        outputs = generate(prompts, new_tokens)
        seconds = time.perf_counter() - started
        if [len(output) for output in outputs] != [new_tokens] * len(prompts):
            raise SystemExit(f"Asked for {new_tokens} tokens each, but got other counts.")
        replies.write(f"{seconds}\n")
