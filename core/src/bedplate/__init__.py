"""Bedplate: an LLM inference engine whose hardware support comes from plugins."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from loguru import logger as _logger

if TYPE_CHECKING:
    from bedplate.checkpoint.fingerprint import ModelChecksum
    from bedplate.engine.async_engine import AsyncEngine, AsyncStream
    from bedplate.engine.engine import Engine, Stream
    from bedplate.engine.outputs import (
        Classification,
        Completion,
        Delta,
        Logprob,
        Memory,
        Output,
        Stats,
    )
    from bedplate.engine.preview import Preview, preview
    from bedplate.engine.saving import check_save_path
    from bedplate.engine.ticket import Ticket
    from bedplate.engine.tracing import prepare_profile_dir
    from bedplate.hooks.selection import PluginStatus, list_plugins
    from bedplate.plugin import (
        BedplateError,
        ContextLengthError,
        DeviceError,
        EngineError,
        ModelError,
        OutOfMemoryError,
        PluginError,
        RequestError,
        SamplingParams,
        SettingsError,
        UnsupportedError,
    )
    from bedplate.plugin.reply import ChatPrompt, ToolCall, ToolCallDelta
    from bedplate.worker.plan import Plan

    __version__: str

__all__ = [
    "AsyncEngine",
    "AsyncStream",
    "BedplateError",
    "ChatPrompt",
    "Classification",
    "Completion",
    "ContextLengthError",
    "Delta",
    "DeviceError",
    "Engine",
    "EngineError",
    "Logprob",
    "Memory",
    "ModelChecksum",
    "ModelError",
    "OutOfMemoryError",
    "Output",
    "Plan",
    "PluginError",
    "PluginStatus",
    "Preview",
    "RequestError",
    "SamplingParams",
    "SettingsError",
    "Stats",
    "Stream",
    "Ticket",
    "ToolCall",
    "ToolCallDelta",
    "UnsupportedError",
    "__version__",
    "check_save_path",
    "list_plugins",
    "prepare_profile_dir",
    "preview",
]

# Names load on first use, so a plugin that imports the contract does not import the engine.
_HOMES = {
    **dict.fromkeys(__all__, "plugin"),
    **dict.fromkeys(["AsyncEngine", "AsyncStream"], "engine.async_engine"),
    **dict.fromkeys(["Engine", "Stream"], "engine.engine"),
    **dict.fromkeys(
        ["Classification", "Completion", "Delta", "Logprob", "Memory", "Output", "Stats"],
        "engine.outputs",
    ),
    **dict.fromkeys(["ChatPrompt", "ToolCall", "ToolCallDelta"], "plugin.reply"),
    "ModelChecksum": "checkpoint.fingerprint",
    **dict.fromkeys(["Preview", "preview"], "engine.preview"),
    "Plan": "worker.plan",
    "Ticket": "engine.ticket",
    "PluginStatus": "hooks.selection",
    "check_save_path": "engine.saving",
    "list_plugins": "hooks.selection",
    "prepare_profile_dir": "engine.tracing",
}

_logger.disable(__name__)

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return _import_module("importlib_metadata").version("bedplate-core")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
