"""The script's entry: what is set for the whole process, from its start to its exit."""

from __future__ import annotations

import gc
import io
import os
import sys
from typing import NoReturn

from bedplate.cli import interrupts


def main() -> NoReturn:
    """Run the command line in `sys.argv`, and exit."""
    # At the default threshold, collections are a tenth of the time that importing torch takes.
    gc.set_threshold(50_000)
    try:
        _prepare_streams()
        interrupts.raise_on_first_interrupt()
        with interrupts.importing():
            from bedplate.cli.app import execute
        sys.exit(execute(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(interrupts.INTERRUPTED)
    finally:
        interrupts.exit_at_once_on_interrupt()
        gc.freeze()  # The last collection, which takes longest, then finds no work.


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # The parent closed it, as with `2>&-`.
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model can say things that the locale's encoding cannot.
        sys.stdout.reconfigure(errors="replace")
