"""Wraps each hook implementation, so that a fault is blamed on the plugin that made it.

pluggy reports neither whose answer it returns nor whose exception it raises. A guard checks each
answer where it is given, and lets a plugin that nobody asked for fail without stopping the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import pluggy
from loguru import logger

from bedplate.hooks.checks import Arguments, BadAnswerError, accept, show
from bedplate.hooks.loader import PLUGIN_FAULTS, REQUIRED_OF_DEVICES, Plugin
from bedplate.plugin import BedplateError, Cache, Device, PluginError, Runner, hookimpl
from bedplate.plugin.errors import summarise

Wrapping: TypeAlias = Generator[None, Any, Any]


class Guard:
    """Calls one plugin's implementation of one hook, and checks its answer."""

    def __init__(self, plugin: Plugin, caller: pluggy.HookCaller, impl: pluggy.HookImpl) -> None:
        assert caller.spec is not None
        self._plugin = plugin
        self._hook = caller.name
        self._spec = caller.spec
        self._impl = impl

    def as_hookimpl(self) -> Callable[..., Any]:
        """Return the function to register in the implementation's place."""
        impl, names = self._impl, self._spec.argnames

        def plain(*values: Any) -> Any:
            return self._answer(dict(zip(names, values, strict=True)))

        def wrapper(*values: Any) -> Wrapping:
            wrap = self._wrap if impl.wrapper else self._chain
            return (yield from wrap(dict(zip(names, values, strict=True))))

        wraps = impl.wrapper or self._hook == "bedplate_wrap_graph"
        mark = hookimpl(
            specname=self._hook, wrapper=wraps, tryfirst=impl.tryfirst, trylast=impl.trylast
        )
        # Taking the spec's signature makes pluggy pass every argument, which the checks need.
        return mark(functools.wraps(self._spec.function)(wrapper if wraps else plain))

    def _call(self, arguments: Arguments) -> Any:
        names = (*self._impl.argnames, *self._impl.kwargnames)
        return self._impl.function(**{name: arguments[name] for name in names if name in arguments})

    def _answer(self, arguments: Arguments) -> Any:
        if self._plugin.error:
            return None
        try:
            answer = self._call(arguments)
            may_defer = self._plugin.kind != "device" or self._hook not in REQUIRED_OF_DEVICES
            return None if answer is None and may_defer else self._accept(answer, arguments)
        except PLUGIN_FAULTS as error:
            self._blame(error)
            return None

    def _chain(self, arguments: Arguments) -> Wrapping:
        """Give the plugin the runner of the plugins inside it. In pluggy, only a wrapper can."""
        inner = yield
        with _closed_on_failure(inner):
            outer = self._answer({**arguments, "runner": inner})
        return inner if outer is None else outer

    def _wrap(self, arguments: Arguments) -> Wrapping:
        """Run the plugin's wrapper. If that fails and is left out, the inner result stands."""
        if self._plugin.error:
            return (yield)
        try:
            generator = self._call(arguments)
            next(generator)
        except PLUGIN_FAULTS as error:
            self._blame(error)
            return (yield)

        inner, inner_error = None, None
        try:
            inner = yield
        except BaseException as error:
            inner_error = error
        with _closed_on_failure(inner):
            try:
                result = _resume(generator, inner, inner_error)
                # The probe of a broken device gives None, which is no fault of its wrappers.
                if result is None and inner is None and inner_error is None:
                    return None
                return self._accept_whole(result, arguments)
            except PLUGIN_FAULTS as error:
                if error is not inner_error:
                    self._blame(error)
        if inner_error:
            raise inner_error
        return inner

    def _accept_whole(self, result: Any, arguments: Arguments) -> Any:
        """Check what a wrapper returned: the list of all answers, if every plugin is asked."""
        if result is None:
            raise _AnswerError("None; a wrapper must return the result that it wraps")
        if self._spec.opts.get("firstresult"):
            return self._accept(result, arguments)
        if not isinstance(result, list):
            raise _AnswerError(f"{show(result)}; expected the list of answers")
        return [self._accept(answer, arguments) for answer in result]

    def _accept(self, answer: Any, arguments: Arguments) -> Any:
        try:
            return accept(self._hook, answer, arguments, self._plugin.name)
        except BadAnswerError as expected:
            raise _AnswerError(f"{show(answer)}; expected {expected}") from None

    def _blame(self, cause: BaseException) -> None:
        """Raise an error that names the plugin, or only warn if the engine can do without it."""
        if isinstance(cause, BedplateError) and self._hook != "bedplate_probe":
            raise cause
        if isinstance(cause, _AnswerError):
            problem = f"answered {self._hook} with {cause}."
        else:
            problem = f"failed in {self._hook}: {summarise(cause)}."
        error = PluginError(self._plugin.name, f"{problem} Update or disable the plugin.")
        # A logits processor may be a guardrail, so a request must not go on without it.
        if self._plugin.required or self._hook == "bedplate_logits_processor":
            raise error from cause
        logger.opt(exception=cause).debug("{}", error)
        self._plugin.leave_out(error)


class _AnswerError(Exception):
    """A wrong answer. The message shows it, and says what was expected."""


def clean_up(action: Callable[[], object]) -> None:
    """Run `action` after a failure. Its own error is only logged, so as not to hide the first."""
    try:
        action()
    except Exception as error:
        logger.warning("Cleaning up after a failure: {}.", summarise(error))


@contextmanager
def _closed_on_failure(answer: object) -> Iterator[None]:
    """Close an inner plugin's answer if the block fails, since the worker will never get it."""
    try:
        yield
    except BaseException:
        if isinstance(answer, Device | Runner | Cache):
            clean_up(answer.close)
        raise


def _resume(generator: Wrapping, result: Any, error: BaseException | None) -> Any:
    try:
        generator.throw(error) if error else generator.send(result)
    except StopIteration as stop:
        return stop.value
    raise RuntimeError("a wrapper must yield exactly once")
