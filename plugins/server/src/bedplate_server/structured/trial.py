"""A script that compiles the grammar on its stdin under resource limits, and prints any error.

llguidance is native code, and a few kilobytes of grammar can overflow its stack or make it allocate
gigabytes. Either would kill the engine's process, so a new grammar is first tried here.
"""

from __future__ import annotations

import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_SECONDS = 3
MAX_BYTES = 512 << 20
# Smaller than the stack of any engine thread, so a grammar that passes here is safe there.
_STACK_BYTES = 1 << 20

LIMITS = LLParserLimits(verbose_errors=False)


def _find_fault(grammar: str) -> str:
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LIMITS)
    if not matcher.is_error():
        matcher.compute_bitmask()
    return matcher.get_error()


def _lower_limit(kind: int, limit: int) -> None:
    _, hard = resource.getrlimit(kind)
    if hard == resource.RLIM_INFINITY or hard > limit:
        resource.setrlimit(kind, (limit, limit))


if __name__ == "__main__":
    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_CPU, MAX_SECONDS)
    _lower_limit(resource.RLIMIT_DATA, MAX_BYTES)
    threading.stack_size(_STACK_BYTES)
    fault = ThreadPoolExecutor().submit(_find_fault, sys.stdin.buffer.read().decode()).result()
    sys.stdout.buffer.write(fault.encode())
