"""What counts as a right answer to each hook."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from pydantic import ValidationError

from bedplate.checkpoint.manifest import is_plain_name
from bedplate.plugin import (
    Adjustment,
    BudgetItem,
    Cache,
    CacheCost,
    Capabilities,
    Device,
    MemoryBudget,
    MemoryLimit,
    Model,
    Ops,
    Probe,
    ReplyFormat,
    Runner,
    Settings,
    WarmUp,
)
from bedplate.plugin.experimental import Executor, KvConnector
from bedplate.plugin.settings import FIXED_BY_THE_WORKERS, explain

Arguments: TypeAlias = Mapping[str, Any]

# These have had their effect by the time that plugins are asked.
_FIXED_SETTINGS = (*FIXED_BY_THE_WORKERS, "revision")


class BadAnswerError(Exception):
    """Its message says what was expected."""


def _expect(condition: object, expected: str) -> None:
    if not condition:
        raise BadAnswerError(expected)


def _is_size(value: object, least: int = 0) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def _probe(answer: Any, _: Arguments) -> None:
    _expect(isinstance(answer, Probe) and isinstance(answer.priority, int), "a Probe")


def _models(answer: Any, _: Arguments) -> None:
    _expect(
        isinstance(answer, Mapping)
        and all(
            isinstance(name, str) and inspect.isclass(model) and issubclass(model, Model)
            for name, model in answer.items()
        ),
        "a mapping from architecture names to subclasses of Model",
    )
    for model in answer.values():
        missing = ", ".join(sorted(model.__abstractmethods__))
        _expect(not missing, f"{model.__name__} to implement {missing}")


def _reply_formats(answer: Any, _: Arguments) -> None:
    _expect(
        isinstance(answer, Sequence) and all(isinstance(item, ReplyFormat) for item in answer),
        "a list of ReplyFormat",
    )


def _adjust_config(answer: Any, _: Arguments) -> None:
    _expect(
        isinstance(answer, Sequence) and all(isinstance(item, Adjustment) for item in answer),
        "a list of Adjustment",
    )
    for item in answer:
        _expect(item.setting not in _FIXED_SETTINGS, f"no change to {item.setting!r}")
        try:
            Settings.model_validate({item.setting: item.value})
        except ValidationError as error:
            complaint, _field = explain(error, Settings, "setting")
            raise BadAnswerError(f"a valid setting ({complaint})") from error


def _environment(answer: Any, _: Arguments) -> None:
    _expect(
        isinstance(answer, Mapping)
        and all(isinstance(text, str) for pair in answer.items() for text in pair),
        "a mapping from names to strings",
    )
    for name, value in answer.items():
        settable = name and "=" not in name and "\0" not in name + value
        _expect(settable, f"only variables that can be set, unlike {name!r}")


def _init_device(answer: Any, _: Arguments) -> None:
    _expect(isinstance(answer, Device), "a Device")
    _expect(isinstance(answer.capabilities, Capabilities), "a Device with Capabilities")


def _ops(answer: Any, _: Arguments) -> None:
    _expect(isinstance(answer, Ops), "an Ops")


def _wrap_graph(answer: Any, arguments: Arguments) -> None:
    _expect(
        isinstance(answer, Runner) and getattr(answer, "model", None) is arguments["runner"].model,
        "a Runner around the one given",
    )


def _cache_cost(answer: Any, arguments: Arguments) -> None:
    _expect(
        isinstance(answer, CacheCost)
        and _is_size(answer.fixed_bytes)
        and _is_size(answer.bytes_per_block, least=int(arguments["config"].model.has_blocks)),
        "a CacheCost in whole bytes, with at least one for a block",
    )


def _determine_memory(answer: Any, _: Arguments) -> None:
    _expect(
        isinstance(answer, MemoryBudget)
        and _is_size(answer.total_bytes)
        and isinstance(answer.items, Sequence)
        and all(isinstance(i, BudgetItem) and _is_size(i.size_bytes) for i in answer.items),
        "a MemoryBudget whose sizes are whole bytes and not negative",
    )


def _limit_memory(answer: Any, _: Arguments) -> None:
    _expect(
        isinstance(answer, MemoryLimit)
        and _is_size(answer.cache_bytes)
        and (answer.idle_bytes is None or _is_size(answer.idle_bytes)),
        "a MemoryLimit in whole bytes, not negative",
    )


def _allocate_cache(answer: Any, arguments: Arguments) -> None:
    _expect(isinstance(answer, Cache), "a Cache")
    config = arguments["config"]
    wanted = {
        "num_blocks": arguments["num_blocks"],
        "block_size": config.settings.block_size,
        "layout": arguments["device"].capabilities.cache_layout,
    }
    for name, value in wanted.items():
        _expect(getattr(answer, name, None) == value, f"a Cache whose {name} is {value!r}")
    count = len(config.model.layers)
    _expect(len(answer.layers) == count, f"a Cache with {count} layers")


def _warm_up(answer: Any, _: Arguments) -> None:
    _expect(isinstance(answer, WarmUp), "a WarmUp")


def _logits_processor(answer: Any, _: Arguments) -> None:
    _expect(callable(answer), "a callable")


def _shard_metadata(answer: Any, _: Arguments) -> None:
    _expect(
        isinstance(answer, Mapping)
        and all(is_plain_name(name) and isinstance(data, bytes) for name, data in answer.items()),
        "a mapping from plain file names to bytes",
    )


def _drafter(answer: Any, _: Arguments) -> None:
    _expect(callable(answer), "a callable that makes a Drafter")


def _executor(answer: Any, _: Arguments) -> None:
    _expect(isinstance(answer, Executor), "an Executor")


def _kv_connector(answer: Any, _: Arguments) -> None:
    _expect(isinstance(answer, KvConnector), "a KvConnector")


_CHECKS: dict[str, Callable[[Any, Arguments], None]] = {
    "bedplate_probe": _probe,
    "bedplate_models": _models,
    "bedplate_adjust_config": _adjust_config,
    "bedplate_reply_formats": _reply_formats,
    "bedplate_environment": _environment,
    "bedplate_init_device": _init_device,
    "bedplate_ops": _ops,
    "bedplate_wrap_graph": _wrap_graph,
    "bedplate_cache_cost": _cache_cost,
    "bedplate_determine_memory": _determine_memory,
    "bedplate_limit_memory": _limit_memory,
    "bedplate_allocate_cache": _allocate_cache,
    "bedplate_warm_up": _warm_up,
    "bedplate_logits_processor": _logits_processor,
    "bedplate_shard_metadata": _shard_metadata,
    "bedplate_drafter": _drafter,
    "bedplate_executor": _executor,
    "bedplate_kv_connector": _kv_connector,
}


def accept(hook_name: str, answer: Any, arguments: Arguments, plugin_name: str) -> Any:
    """Return one plugin's answer, signed with its name where it has room, or raise."""
    _CHECKS[hook_name](answer, arguments)
    if hook_name == "bedplate_adjust_config":
        return [_signed(item, plugin_name) for item in answer]
    return _signed(answer, plugin_name)


def _signed(answer: Any, plugin_name: str) -> Any:
    if isinstance(answer, Adjustment | MemoryLimit | WarmUp) and not answer.by:
        return replace(answer, by=plugin_name)
    return answer


def show(answer: object) -> str:
    shortener = reprlib.Repr()
    shortener.maxother = 160
    return shortener.repr(answer)
