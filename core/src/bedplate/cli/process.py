"""The script's entry point, and what it sets for the whole process: streams and Ctrl-C."""

from __future__ import annotations

import gc
import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

_INTERRUPTED = 128 + signal.SIGINT  # the exit status that shells use for Ctrl-C


def main() -> NoReturn:
    """Run the command line in `sys.argv`, and exit."""
    # At the default threshold, collections are a tenth of the time that importing torch takes.
    gc.set_threshold(50_000)
    try:
        _prepare_streams()
        raise_on_first_interrupt()
        with importing():
            from bedplate.cli.app import execute
        sys.exit(execute(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    finally:
        _exit_at_once_on_interrupt()
        gc.freeze()  # The last collection, which takes longest, then finds no work.


def raise_on_first_interrupt() -> None:
    """Make the next Ctrl-C raise, and any later one exit: raising would break the clean-up."""

    def interrupt() -> None:
        _exit_at_once_on_interrupt()
        raise KeyboardInterrupt

    _on_interrupt(interrupt)


@contextmanager
def importing() -> Iterator[None]:
    """Make Ctrl-C exit at once, since an import may swallow a `KeyboardInterrupt` or rename it."""
    previous = signal.getsignal(signal.SIGINT)
    _exit_at_once_on_interrupt()
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _exit_at_once_on_interrupt() -> None:
    _on_interrupt(lambda: os._exit(_INTERRUPTED))


def _on_interrupt(action: Callable[[], None]) -> None:
    # A shell starts background jobs with the signal ignored, and that must stay so.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda number, frame: action())


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # The parent closed it, as with `2>&-`.
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model can say things that the locale's encoding cannot.
        sys.stdout.reconfigure(errors="replace")
