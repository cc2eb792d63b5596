"""Every error that Bedplate raises on purpose. A message names the culprit and the next step."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class BedplateError(Exception):
    """The base of our errors. Its message is fit to show to a user without a traceback."""


class SettingsError(BedplateError, ValueError):
    """A setting or a plugin option is unknown, malformed or at odds with another."""


class ModelError(BedplateError):
    """A checkpoint cannot be found, read or written, or does not match its own configuration."""


class UnsupportedError(BedplateError):
    """Something valid was asked for that Bedplate, or this device, does not implement."""


class DeviceError(BedplateError):
    """The device is absent, busy or failing."""


class OutOfMemoryError(DeviceError):
    """The weights, a step or the cache do not fit."""


class EngineError(BedplateError):
    """The engine cannot serve: it is closed, asleep or without a model, or a step failed."""


class RequestError(BedplateError, ValueError):
    """One request is invalid. Other requests are unharmed."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        """The argument or sampling parameter at fault, if there is a single one."""


class ContextLengthError(RequestError):
    """A prompt, alone or with the tokens to generate, is too long, or has too many images."""


class PluginError(BedplateError):
    """A plugin cannot be loaded, failed in a hook or broke the contract."""

    def __init__(self, plugin: str, problem: str) -> None:
        super().__init__(plugin, problem)
        self.plugin = plugin
        self.problem = problem

    def __str__(self) -> str:
        return f"Plugin {self.plugin!r} {self.problem}"


def suggest(name: str, known: Iterable[str]) -> str:
    """Return advice for an unknown name: the nearest known name, or else a list of them all."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."


def summarise(error: BaseException) -> str:
    """Return an exception's kind and message, to go inside a sentence."""
    return f"{type(error).__name__}: {error}".rstrip(".: \n")
