"""Ctrl-C where a `KeyboardInterrupt` would do harm."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

INTERRUPTED = 128 + signal.SIGINT
"""The exit status that shells use for Ctrl-C."""


def exit_at_once_on_interrupt() -> None:
    _handle(lambda: os._exit(INTERRUPTED))


def raise_on_first_interrupt() -> None:
    """A second exception would land in the clean-up that the first began."""

    def interrupt() -> None:
        exit_at_once_on_interrupt()
        raise KeyboardInterrupt

    _handle(interrupt)


def _handle(action: Callable[[], None]) -> None:
    # A shell starts background jobs with the signal ignored, and that must stay so.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda number, frame: action())


@contextmanager
def importing() -> Iterator[None]:
    """Libraries swallow an interrupt in mid-import, or call it an ImportError. So raise none."""
    previous = signal.getsignal(signal.SIGINT)
    exit_at_once_on_interrupt()
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
