"""The script's entry: what is set for the whole process, from its start to its exit."""

from __future__ import annotations

import gc
import io
import os
import sys
from typing import NoReturn

from bedplate.cli import interrupts

# Importing torch makes some hundred thousand objects that never die. At Python's own threshold
# the collector searches them again and again, which is a tenth of the import's time.
_ALLOCATIONS_PER_COLLECTION = 50_000


def main() -> NoReturn:
    """Run the command line in `sys.argv`, and exit."""
    try:
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        _prepare_streams()
        interrupts.raise_on_first_interrupt()
        with interrupts.importing():
            from bedplate.cli.app import execute
        sys.exit(execute(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(interrupts.INTERRUPTED)
    finally:
        interrupts.exit_at_once_on_interrupt()
        # Exit handlers still run, but the last collection, which takes longest, finds no work.
        gc.freeze()


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # The parent closed it, as with `2>&-`.
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model can say things that the locale's encoding cannot.
        sys.stdout.reconfigure(errors="replace")
