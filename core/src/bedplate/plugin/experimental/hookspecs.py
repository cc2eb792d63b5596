"""The experimental hooks. Each is called only if a setting asks for it."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable

from bedplate.plugin.config import Config
from bedplate.plugin.experimental.connector import KvConnector
from bedplate.plugin.experimental.drafter import Drafter
from bedplate.plugin.experimental.executor import Executor
from bedplate.plugin.hookspecs import hookspec


@hookspec(firstresult=True)
def bedplate_drafter(config: Config) -> Callable[[], Drafter]:
    """Return a callable that makes the `Drafter` of one sequence.

    Called once, in the driver, with the frozen config and before torch is imported. Only the
    plugin that the `speculative` setting names is asked.
    Raise `UnsupportedError` to refuse the model.
    """


@hookspec(firstresult=True)
def bedplate_executor(config: Config) -> Executor:
    """Return what places the workers.

    Called once, in the driver. Only the plugin that the `executor` setting names is asked.
    """


@hookspec(firstresult=True)
def bedplate_kv_connector(config: Config, checksum: str) -> KvConnector:
    """Return this rank's connector for one model. It lasts through sleeps.

    Called in each worker, after the weights load and before memory is measured and the cache is
    allocated. `checksum` covers the checkpoint's config and weights. Only the plugin that the
    `kv_connector` setting names is asked.
    """
