"""Stands between pluggy and one hook implementation, so that every fault has a name on it.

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
from bedplate.hooks.loader import REQUIRED_OF_DEVICES, Plugin
from bedplate.plugin import BedplateError, Cache, Device, PluginError, Runner, hookimpl
from bedplate.plugin.errors import summarise

Wrapping: TypeAlias = Generator[None, Any, Any]

# Vendors' SDKs are known to call `sys.exit`.
_FAULTS = (Exception, SystemExit)


class Guard:
    def __init__(self, plugin: Plugin, caller: pluggy.HookCaller, impl: pluggy.HookImpl) -> None:
        assert caller.spec is not None
        self._plugin = plugin
        self._hook = caller.name
        self._spec = caller.spec
        self._impl = impl

    def as_hookimpl(self) -> Callable[..., Any]:
        """Return the function to register in the implementation's place."""
        folds = self._hook == "bedplate_wrap_graph" and not self._impl.wrapper

        def named(values: tuple[Any, ...]) -> Arguments:
            return dict(zip(self._spec.argnames, values, strict=True))

        def plain(*values: Any) -> Any:
            return self._answer(named(values))

        def wrapper(*values: Any) -> Wrapping:
            return (yield from (self._fold if folds else self._wrap)(named(values)))

        wraps = folds or self._impl.wrapper
        mark = hookimpl(
            specname=self._hook,
            wrapper=wraps,
            tryfirst=self._impl.tryfirst,
            trylast=self._impl.trylast,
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
            owed = self._plugin.kind == "device" and self._hook in REQUIRED_OF_DEVICES
            return None if answer is None and not owed else self._accept(answer, arguments)
        except _FAULTS as error:
            self._blame(error, arguments)
            return None

    def _fold(self, arguments: Arguments) -> Wrapping:
        """pluggy cannot hand one answer to the next plugin, but nested wrappers can."""
        inner = yield
        with _closed_on_failure(inner):
            outer = self._answer({**arguments, "runner": inner})
        return inner if outer is None else outer

    def _wrap(self, arguments: Arguments) -> Wrapping:
        if self._plugin.error:
            return (yield)
        try:
            generator = self._call(arguments)
            next(generator)
        except _FAULTS as error:
            self._blame(error, arguments)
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
            except _FAULTS as error:
                if error is not inner_error:
                    self._blame(error, arguments)
        if inner_error:
            raise inner_error
        return inner

    def _accept_whole(self, result: Any, arguments: Arguments) -> Any:
        """A wrapper returns the hook's whole result: a list, if every plugin is asked."""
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

    def _blame(self, cause: BaseException, arguments: Arguments) -> None:
        """Raise, unless the engine can do without this plugin."""
        if isinstance(cause, BedplateError) and self._hook != "bedplate_probe":
            raise cause
        if isinstance(cause, _AnswerError):
            problem = f"answered {self._hook} with {cause}."
        else:
            problem = f"failed in {self._hook}: {summarise(cause)}."
        error = PluginError(self._plugin.name, f"{problem} Update or disable the plugin.")
        params = arguments.get("params")
        if self._plugin.required or (params and self._plugin.name in params.extra):
            raise error from cause
        logger.opt(exception=cause).debug("{}", error)
        if params is None:
            self._plugin.leave_out(error)
        else:
            # One request must not switch a plugin off for the others.
            logger.warning("{} This request goes on without it.", error)


class _AnswerError(Exception):
    """Its message is the answer, and what was expected."""


@contextmanager
def _closed_on_failure(answer: object) -> Iterator[None]:
    """An answer that an outer plugin's failure cuts off never reaches the worker's clean-up."""
    try:
        yield
    except BaseException:
        if isinstance(answer, Device | Runner | Cache):
            try:
                answer.close()
            except Exception as error:
                logger.warning("Cleaning up after a failed start: {}.", summarise(error))
        raise


def _resume(generator: Wrapping, result: Any, error: BaseException | None) -> Any:
    try:
        generator.throw(error) if error else generator.send(result)
    except StopIteration as stop:
        return stop.value
    raise RuntimeError("a wrapper must yield exactly once")
