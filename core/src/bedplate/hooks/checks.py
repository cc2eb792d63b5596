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
    ModelSpec,
    Ops,
    PortableWeight,
    Probe,
    ReplyFormat,
    Runner,
    Settings,
    WarmUp,
)
from bedplate.plugin.experimental import (
    AdapterCheckpoint,
    Chat,
    Checkpoint,
    DescribedModel,
    Executor,
    KvConnector,
    LoadedTokenizer,
    PoolingConfig,
    Remote,
    Vision,
)
from bedplate.plugin.settings import FIXED_BY_THE_WORKERS, explain

Arguments: TypeAlias = Mapping[str, Any]

# These have had their effect by the time that plugins are asked.
_FIXED_SETTINGS = (*FIXED_BY_THE_WORKERS, "revision")


class BadAnswerError(Exception):
    """A plugin gave a wrong answer. The message says what was expected."""


def _expect(condition: object, expected: str) -> None:
    if not condition:
        raise BadAnswerError(expected)


def _is_size(value: object, least: int = 0) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def _is_list(value: object, kind: type) -> bool:
    return isinstance(value, Sequence) and all(isinstance(item, kind) for item in value)


def _is_mapping(value: object, fits: Callable[[Any, Any], object]) -> bool:
    return isinstance(value, Mapping) and all(fits(*pair) for pair in value.items())


def _is_model(name: object, model: object) -> bool:
    return isinstance(name, str) and inspect.isclass(model) and issubclass(model, Model)


def _is_described(answer: object) -> bool:
    return (
        isinstance(answer, DescribedModel)
        and isinstance(answer.spec, ModelSpec)
        and _is_model(answer.spec.architecture, answer.model_class)
    )


def _is_budget(answer: object) -> bool:
    return (
        isinstance(answer, MemoryBudget)
        and _is_size(answer.total_bytes)
        and _is_list(answer.items, BudgetItem)
        and all(_is_size(item.size_bytes) for item in answer.items)
    )


def _is_limit(answer: object) -> bool:
    return (
        isinstance(answer, MemoryLimit)
        and _is_size(answer.cache_bytes)
        and (answer.idle_bytes is None or _is_size(answer.idle_bytes))
    )


# By hook: what its answer must be, in words, and the class or the test that says so.
_EXPECTED: dict[str, tuple[str, type | Callable[[Any], bool]]] = {
    "probe": ("a Probe", lambda it: isinstance(it, Probe) and isinstance(it.priority, int)),
    "models": (
        "a mapping from architecture names to subclasses of Model",
        lambda it: _is_mapping(it, _is_model),
    ),
    "adjust_config": ("a list of Adjustment", lambda it: _is_list(it, Adjustment)),
    "reply_formats": ("a list of ReplyFormat", lambda it: _is_list(it, ReplyFormat)),
    "environment": (
        "a mapping from names to strings",
        lambda it: _is_mapping(it, lambda *pair: _is_list(pair, str)),
    ),
    "init_device": ("a Device", Device),
    "ops": ("an Ops", Ops),
    "determine_memory": ("a MemoryBudget whose sizes are whole bytes and not negative", _is_budget),
    "limit_memory": ("a MemoryLimit in whole bytes, not negative", _is_limit),
    "allocate_cache": ("a Cache", Cache),
    "warm_up": ("a WarmUp", WarmUp),
    "logits_processor": ("a callable", callable),
    "shard_metadata": (
        "a mapping from plain file names to bytes",
        lambda it: _is_mapping(it, lambda k, v: is_plain_name(k) and isinstance(v, bytes)),
    ),
    "remote": ("a Remote", Remote),
    "checkpoint": ("a Checkpoint", Checkpoint),
    "describe_model": ("a DescribedModel of a subclass of Model and a ModelSpec", _is_described),
    "pooling": ("a PoolingConfig", PoolingConfig),
    "tokenizer": ("a LoadedTokenizer", LoadedTokenizer),
    "chat": ("a Chat", Chat),
    "vision": ("a Vision", Vision),
    "adapter": ("an AdapterCheckpoint", AdapterCheckpoint),
    "calibrate": (
        "a mapping from weights' names to PortableWeight",
        lambda it: _is_mapping(it, lambda _, weight: isinstance(weight, PortableWeight)),
    ),
    "drafter": ("a callable that makes a Drafter", callable),
    "executor": ("an Executor", Executor),
    "kv_connector": ("a KvConnector", KvConnector),
}


def accept(hook_name: str, answer: Any, arguments: Arguments, plugin_name: str) -> Any:
    """Return one plugin's answer, with its name in any `by` field, or raise `BadAnswerError`."""
    hook = hook_name.removeprefix("bedplate_")
    if hook in _EXPECTED:
        expected, test = _EXPECTED[hook]
        _expect(isinstance(answer, test) if isinstance(test, type) else test(answer), expected)
    _check_details(hook, answer, arguments)
    if hook == "adjust_config":
        return [_signed(item, plugin_name) for item in answer]
    return _signed(answer, plugin_name)


def _check_details(hook: str, answer: Any, arguments: Arguments) -> None:
    """Make the checks that need the hook's arguments, or that have a message of their own."""
    match hook:
        case "models":
            for model in answer.values():
                missing = ", ".join(sorted(model.__abstractmethods__))
                _expect(not missing, f"{model.__name__} to implement {missing}")
        case "adjust_config":
            for adjustment in answer:
                _check_adjustment(adjustment)
        case "environment":
            for name, value in answer.items():
                settable = name and "=" not in name and "\0" not in name + value
                _expect(settable, f"only variables that can be set, unlike {name!r}")
        case "init_device":
            _expect(isinstance(answer.capabilities, Capabilities), "a Device with Capabilities")
        case "wrap_graph":
            model = getattr(answer, "model", None) if isinstance(answer, Runner) else None
            _expect(model is arguments["runner"].model, "a Runner around the one given")
        case "cache_cost":
            _expect(
                isinstance(answer, CacheCost)
                and _is_size(answer.fixed_bytes)
                and _is_size(answer.bytes_per_block, int(arguments["config"].model.has_blocks)),
                "a CacheCost in whole bytes, with at least one for a block",
            )
        case "allocate_cache":
            _check_cache(answer, arguments)


def _check_adjustment(item: Adjustment) -> None:
    _expect(item.setting not in _FIXED_SETTINGS, f"no change to {item.setting!r}")
    try:
        Settings.model_validate({item.setting: item.value})
    except ValidationError as error:
        complaint, _field = explain(error, Settings, "setting")
        raise BadAnswerError(f"a valid setting ({complaint})") from error


def _check_cache(cache: Cache, arguments: Arguments) -> None:
    config = arguments["config"]
    wanted = {
        "num_blocks": arguments["num_blocks"],
        "block_size": config.settings.block_size,
        "layout": arguments["device"].capabilities.cache_layout,
    }
    for name, value in wanted.items():
        _expect(getattr(cache, name, None) == value, f"a Cache whose {name} is {value!r}")
    count = len(config.model.layers)
    _expect(len(cache.layers) == count, f"a Cache with {count} layers")


def _signed(answer: Any, plugin_name: str) -> Any:
    if isinstance(answer, Adjustment | MemoryLimit | WarmUp) and not answer.by:
        return replace(answer, by=plugin_name)
    return answer


def show(answer: object) -> str:
    """Return an answer's `repr`, cut to fit in a message."""
    shortener = reprlib.Repr()
    shortener.maxother = 160
    return shortener.repr(answer)
