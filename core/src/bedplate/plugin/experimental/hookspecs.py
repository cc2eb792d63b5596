"""The experimental hooks. Each is called only if a setting asks for it."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable

from bedplate.plugin.config import Config
from bedplate.plugin.experimental.drafter import Drafter
from bedplate.plugin.hookspecs import hookspec


@hookspec(firstresult=True)
def bedplate_drafter(config: Config) -> Callable[[], Drafter]:
    """Return a callable that makes the `Drafter` of one sequence.

    Called once, in the driver, with the frozen config and before torch is imported. Only the
    plugin that the `speculative` setting names is asked.
    Raise `UnsupportedError` to refuse the model.
    """
