"""Checks and compiles grammars with llguidance, and caches the results."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from functools import lru_cache

from llguidance import LLMatcher

from bedplate_server.structured import trial
from bedplate_server.structured.shapes import TOO_COMPLEX, SchemaError
from bedplate_server.structured.vocabulary import Vocabulary

# llguidance quotes the grammar that we wrote, and its positions mean nothing in the caller's text.
_OUR_GRAMMAR = re.compile(r"^at \d+\(\d+\): |^ *\d* \|.*$|^ *\^+$", re.MULTILINE)

_MAX_WRITTEN_CHARACTERS = 8 << 20

SUBJECTS = {"extra": "The structured output's schema or pattern", "tools": "A tool's schema"}


@dataclass(frozen=True)
class Matcher:
    """One sequence's position in a compiled grammar."""

    state: LLMatcher
    dummy_eos: int
    """An extra token id, which llguidance takes as the end of text. The model never sees it."""


def new_matcher(grammar: str, vocabulary: Vocabulary, cache_salt: str | None) -> Matcher:
    """Return a matcher at the start of a grammar, which must have been `checked`.

    Any remaining fault shows as an error in the matcher's state. The salt is part of every cache
    key, or a fast start would reveal that another client had sent the same schema.
    """
    return Matcher(vocabulary.compile(grammar, cache_salt).deep_copy(), vocabulary.tokens.eos_token)


def checked(grammar: str, cache_salt: str | None) -> str:
    """Return the grammar if it compiles in a trial process, and otherwise raise `SchemaError`."""
    if len(grammar) > _MAX_WRITTEN_CHARACTERS:
        raise SchemaError(TOO_COMPLEX)
    if fault := _find_fault(grammar, cache_salt):
        raise SchemaError(fault)
    return grammar


def explain_fault(fault: str) -> str:
    """Reword an error of llguidance for the client."""
    if "NoExtensionBias" in fault:
        return "no text matches it"
    fault = fault.replace("anyOf is empty", "an enum or an anyOf has no member that fits")
    return textwrap.shorten(_OUR_GRAMMAR.sub("", fault)[:1000], 400).rstrip(".")


@lru_cache(maxsize=128)
def _find_fault(grammar: str, cache_salt: str | None) -> str:
    """Return what is wrong with a grammar, if anything, from its trial in a child process."""
    done = subprocess.run(
        [sys.executable, "-P", trial.__file__],
        input=grammar.encode(),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "RAYON_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C would look like a fault of the grammar.
    )
    if done.returncode > 0:
        raise RuntimeError(f"Trying the grammar failed: {done.stderr.decode(errors='replace')}")
    if done.returncode:
        return (
            f"{TOO_COMPLEX} to compile in {trial.MAX_SECONDS} s and "
            f"{trial.MAX_BYTES >> 20} MiB, or its references nest too deep"
        )
    return explain_fault(done.stdout.decode())
