"""A script that compiles the grammar on its stdin, within limits, and prints any fault in it.

llguidance is native code, and a few kilobytes of grammar can overflow its stack or ask it for
gigabytes. Either would end the engine's process, so a new grammar is tried in this one first.
"""

from __future__ import annotations

import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MOST_SECONDS = 3
MOST_BYTES = 512 << 20
# Less than any of the engine's threads has.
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
    _lower_limit(resource.RLIMIT_CPU, MOST_SECONDS)
    _lower_limit(resource.RLIMIT_DATA, MOST_BYTES)
    threading.stack_size(_STACK_BYTES)
    fault = ThreadPoolExecutor().submit(_find_fault, sys.stdin.buffer.read().decode()).result()
    sys.stdout.buffer.write(fault.encode())
