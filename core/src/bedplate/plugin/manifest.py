"""A plugin's identity: its manifest, and a logger that carries its name."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass

from loguru import logger

from bedplate.plugin.config import Config
from bedplate.plugin.features import VERSION_1_FEATURES
from bedplate.plugin.settings import Options

CONTRACT_VERSION = 1
"""The newest contract version that this core supports. Plugins for earlier ones also run."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """Describes a plugin to the core. A packaged plugin must have one, named `manifest`."""

    contract: int
    """The contract version that the plugin was written for. Write the number, not our constant."""
    name: str | None = None
    """Names an object in `Engine(plugins=[...])`. A packaged plugin has its entry point's name."""
    options: type[Options] | None = None
    """The plugin's options class. Users set them as `-o name.field=value`."""
    features: Set[str] = VERSION_1_FEATURES
    """The `FEATURES` that a device or runner understands. Write the names, or add to the default.

    Without "ops" it is a whole-model runtime, and gets only models that are `is_standard`.
    """
    cache_layouts: tuple[str, ...] | None = None
    """The `Cache.layout` tags that the plugin's runner can use. None means any."""
    own_process: bool = False
    """The plugin has process-wide state, so by default the worker gets a process of its own."""
    replicas_in_step: bool | Callable[[Config], bool] = False
    """All replicas must step together: see `Step.group`. If one fails, they all do.

    A function decides for each model.
    """
    enforces_tools: bool = False
    """The plugin's logits processors constrain tool calls as `SequenceStart.reply` asks."""
    simulator: str | None = None
    """For `simulate`: the import path of an add-on that puts a stand-in SDK beneath this plugin."""


class Logger:
    """A plugin's logger. `loguru.logger.enable("bedplate")` turns it on, along with the core's.

    Messages are written as they are, never used as templates.
    """

    def __init__(self, plugin: str) -> None:
        self._plugin = plugin

    def debug(self, message: str) -> None:
        """Log a detail for whoever is debugging."""
        self._log("DEBUG", message)

    def info(self, message: str) -> None:
        """Log something that went as planned."""
        self._log("INFO", message)

    def warning(self, message: str) -> None:
        """Log something that the user should act on. The CLI shows these by default."""
        self._log("WARNING", message)

    def _log(self, level: str, message: str) -> None:
        logger.log(level, "{}: {}", self._plugin, message)
