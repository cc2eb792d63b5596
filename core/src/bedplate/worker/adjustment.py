"""Adjusts the settings until every plugin, and the core, can work with them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from loguru import logger

from bedplate.hooks.defaults import CORE
from bedplate.hooks.manager import Hooks
from bedplate.hooks.negotiation import why_no_snapshots
from bedplate.plugin import (
    Adjustment,
    Config,
    EncoderAttentionSpec,
    Settings,
    SettingsError,
    format_bytes,
)
from bedplate.plugin.settings import MOST_ADAPTER_RANK

_MOST_ROUNDS = 16
_ADAPTER_SLOTS = 4
_DEFAULT_STATE_BYTES = 2 << 30
_FEWEST_DEFAULT_SLOTS = 8
_DEFAULT_SNAPSHOT_BYTES = 1 << 30
_SNAPSHOTS_FOR_A_SEQUENCE = 4


def settle(config: Config, hooks: Hooks, adapter_ranks: Sequence[int] = ()) -> Config:
    """Apply adjustments until nobody wants another."""
    config = reduce(_apply, _for_adapters(config, adapter_ranks), config)
    starts = []
    for _ in range(_MOST_ROUNDS):
        starts.append(len(config.adjustments))
        changed = reduce(_apply, hooks.adjust_config(config), config)
        # The core waits for the plugins, whose changes may remove the need for its own.
        if changed is config:
            changed = reduce(_apply, _core_adjustments(config, hooks), config)
        if changed is config:
            _log(config)
            return config
        config = changed
    # Rivals may take turns, so the last round alone can show only one of them.
    raise _disagreement(config.adjustments[starts[_MOST_ROUNDS // 2] :])


def _for_adapters(config: Config, ranks: Sequence[int]) -> Iterator[Adjustment]:
    """Make room for the adapters that the engine starts with."""
    if ranks and config.is_default("max_adapters"):
        reason = "adapters were given"
        yield Adjustment(setting="max_adapters", value=_ADAPTER_SLOTS, reason=reason, by=CORE)
    rank = min(max(ranks, default=0), MOST_ADAPTER_RANK)
    if rank > config.settings.max_adapter_rank and config.is_default("max_adapter_rank"):
        reason = "an adapter has that rank"
        yield Adjustment(setting="max_adapter_rank", value=rank, reason=reason, by=CORE)


def _core_adjustments(config: Config, hooks: Hooks) -> list[Adjustment]:
    wanted = (replace(each, by=CORE) for each in _for_the_model(config, hooks))
    changes = [each for each in wanted if getattr(config.settings, each.setting) != each.value]
    return changes or _for_the_step(config)


def _for_the_model(config: Config, hooks: Hooks) -> Iterator[Adjustment]:
    """Turn off what the model's architecture cannot do."""
    model = config.model
    if any(isinstance(layer, EncoderAttentionSpec) for layer in model.layers):
        reason = "in an encoder, each token depends on those after it"
        for setting in ("enable_prefix_caching", "enable_chunked_prefill"):
            yield Adjustment(setting=setting, value=False, reason=reason)
        yield Adjustment(setting="kv_connector", value=None, reason=reason)
    short = model.rope.short_context if model.rope else None
    if short and short < config.max_model_len and "max_model_len" not in config.given:
        reason = "a longer context has other RoPE factors, for short texts too. Set it for more"
        yield Adjustment(setting="max_model_len", value=short, reason=reason)
    if model.task == "embed":
        yield Adjustment(setting="speculative", value=None, reason="the model generates nothing")
    if model.task == "embed" and model.has_blocks:
        reason = "pooling needs every token's state, which the cache does not hold"
        yield Adjustment(setting="enable_prefix_caching", value=False, reason=reason)
        yield Adjustment(setting="kv_connector", value=None, reason=reason)
    if model.state_size:
        if why := why_no_snapshots(hooks.plugins):
            reason = f"it needs copies of the recurrent state, and {why}"
            yield Adjustment(setting="enable_prefix_caching", value=False, reason=reason)
        reason = "a connector carries blocks, and no recurrent state"
        yield Adjustment(setting="kv_connector", value=None, reason=reason)
        reason = "recurrent state cannot go back to before a wrong draft token"
        yield Adjustment(setting="speculative", value=None, reason=reason)
        slot_bytes = config.state_bytes // (config.num_state_slots + 1)
        fitting = max(_FEWEST_DEFAULT_SLOTS, _DEFAULT_STATE_BYTES // slot_bytes)
        if config.is_default("max_num_seqs") and fitting < config.num_state_slots:
            reason = f"each sequence's recurrent state takes {format_bytes(slot_bytes)}"
            yield Adjustment(setting="max_num_seqs", value=fitting, reason=reason)
        elif not why and config.settings.enable_prefix_caching:
            yield from _for_snapshots(config, slot_bytes)


def _for_snapshots(config: Config, slot_bytes: int) -> Iterator[Adjustment]:
    """Keep a turn's snapshots for each sequence that may run, if they are small enough."""
    wanted = _SNAPSHOTS_FOR_A_SEQUENCE * config.settings.max_num_seqs
    count = max(_FEWEST_DEFAULT_SLOTS, min(wanted, _DEFAULT_SNAPSHOT_BYTES // slot_bytes))
    if config.is_default("max_state_snapshots"):
        reason = f"each snapshot of the recurrent state takes {format_bytes(slot_bytes)}"
        yield Adjustment(setting="max_state_snapshots", value=count, reason=reason)


def _for_the_step(config: Config) -> list[Adjustment]:
    """Make the limits of a step consistent with each other."""
    settings = config.settings
    tokens = settings.max_num_batched_tokens
    if not settings.enable_chunked_prefill and tokens < config.max_model_len:
        if "max_num_batched_tokens" in config.given:
            chunking = ", or enable chunked prefill" if config.model.task == "generate" else ""
            raise SettingsError(
                f"Without chunked prefill a step must hold a whole prompt, but "
                f"max_num_batched_tokens is {tokens} and max_model_len is {config.max_model_len}. "
                f"Raise the first, or lower the second{chunking}."
            )
        setting, value = "max_num_batched_tokens", config.max_model_len
        reason = "without chunked prefill, a step must hold a whole prompt"
    elif settings.max_num_seqs > tokens:
        setting, value = "max_num_seqs", tokens
        reason = "every sequence in a step brings at least one token"
    else:
        return []
    return [Adjustment(setting=setting, value=value, reason=reason, by=CORE)]


def _apply(config: Config, adjustment: Adjustment) -> Config:
    name = adjustment.setting
    value = getattr(Settings.model_validate({name: adjustment.value}), name)
    previous = getattr(config.settings, name)
    if value == previous:
        return config
    return replace(
        config,
        settings=config.settings.model_copy(update={name: value}),
        adjustments=(*config.adjustments, replace(adjustment, value=value, previous=previous)),
    )


def _log(config: Config) -> None:
    for item in config.adjustments:
        level = "WARNING" if item.setting in config.given else "INFO"
        message = "{0.by} changed {0.setting} from {0.previous} to {0.value}: {0.reason}"
        logger.log(level, message, item)


def _disagreement(adjustments: Sequence[Adjustment]) -> SettingsError:
    latest = {(item.by, item.setting): item for item in adjustments}.values()
    wishes = "; ".join(f"{a.by} wants {a.setting}={a.value} ({a.reason})" for a in latest)
    return SettingsError(f"The plugins cannot agree: {wishes}. Disable one of them.")
