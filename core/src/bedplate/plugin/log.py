"""The logger for plugins."""

from __future__ import annotations

from loguru import logger


class Logger:
    """Logs under the core's name, so one `loguru.logger.enable("bedplate")` governs every plugin.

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
