"""Sleeping, swapping, saving and profiling."""

from __future__ import annotations

import gc
import json
import weakref
from random import Random
from typing import Any

import torch
from torch import Tensor

from bedplate import BedplateError, SamplingParams, UnsupportedError
from bedplate.plugin import PLAIN_LAYOUT, format_bytes
from bedplate_testing.kit.checkpoints import DEEPER, PLAIN, QWEN2, TWIN
from bedplate_testing.kit.checks.graph import compare_with_eager
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.rig import Rig
from bedplate_testing.kit.script import random_tokens
from bedplate_testing.kit.spy import Parts
from bedplate_testing.kit.tolerance import require_close, tolerance_for
from bedplate_testing.kit.verdict import CheckError, expecting
from bedplate_testing.simulation import active_device

# An SDK may keep a few constants. The weights are ten times this.
_KEPT_CONSTANTS_BYTES = 64 << 10
# Clocks of a host and a card are only roughly aligned.
_CLOCK_SLACK_US = 1e6
_PARAMS = SamplingParams(max_tokens=4, ignore_eos=True, temperature=0, logprobs=8)


def check_sleep(lab: Lab) -> None:
    # What an earlier engine left would raise the mark that this one must get back to.
    lab.stop()
    gc.collect()
    rig = lab.warm_rig()
    engine, before = rig.engine, _answers(rig)
    for level, order in (1, ("weights", "kv_cache")), (2, ("kv_cache", "weights")):
        watched = rig.call(_watch_memory)
        # On the host, the weights are already where level 1 wants them.
        keeps_weights = level == 1 and rig.spy.shares_host_memory
        awake_bytes = engine.memory().used_bytes
        try:
            engine.sleep(level)
        except UnsupportedError as refusal:
            lab.notes.append(f"Refused: {refusal}")
            _require_same(_answers(rig), before, "After refusing to sleep")
            return
        _require_released(watched, level, keeps_weights=keeps_weights)
        if not rig.spy.shares_host_memory:
            _require_freed(rig, level, awake_bytes)
        with expecting(f"The engine wakes from level {level}, with its {order[0]} first."):
            for tag in order:
                engine.wake(tag)
            after = _answers(rig)
        _require_same(after, before, f"After waking from level {level}")
        # The same prompt would not show a graph that reads the former cache.
        try:
            compare_with_eager(lab, rig)
        except CheckError as error:
            raise CheckError(
                f"After waking from level {level}, no graph uses stale addresses. {error.expected}",
                error.happened,
            ) from None


def check_swap(lab: Lab) -> None:
    rig = lab.warm_rig()
    engine, before = rig.engine, _answers(rig)

    def cancel(task: str, done: int, total: int) -> None:
        if done:
            raise _CancelledError("the conformance kit cancelled this load")

    try:
        engine.load(lab.checkpoint(TWIN), progress=cancel)
    except _CancelledError:
        _require_same(_answers(rig), before, "After a failed swap")
    for model in TWIN, QWEN2, DEEPER:
        try:
            engine.load(lab.checkpoint(model), warm_up=False)
        except UnsupportedError as refusal:
            lab.notes.append(f"{model} is refused: {refusal}")
            continue
        prompt, bound = _prompt(rig), tolerance_for(rig.config).logits
        expected = f"The logits of {model}, swapped in, match the reference"
        require_close(
            engine.logits(prompt), lab.oracle_of(rig, model).logits(prompt), bound, expected
        )
    engine.load(lab.checkpoint(PLAIN))
    _require_same(_answers(rig), before, "After swapping back")


def check_save(lab: Lab) -> None:
    for quantization in None, *lab.capabilities.quantizations:
        rig = lab.start_if_supported(QWEN2, quantization=quantization, warm_up=False)
        rig = rig or lab.start(quantization=quantization, warm_up=False)
        before, folder = _answers(rig), lab.new_path()
        rig.engine.save_sharded_state(folder)
        rig.engine.load(folder)
        _require_same(_answers(rig), before, f"Saved and loaded with quantization={quantization}")


def check_profile(lab: Lab) -> None:
    rig = lab.start(warm_up=False)
    _answers(rig)
    rig.engine.start_profile(lab.new_path())
    _answers(rig)
    events = json.loads(rig.engine.stop_profile().read_bytes())["traceEvents"]
    spans = [event for event in events if event.get("ph") == "X"]
    steps = [event for event in spans if event.get("cat") == "engine"]
    start, end = steps[0]["ts"] - _CLOCK_SLACK_US, steps[-1]["ts"] + _CLOCK_SLACK_US
    others = [event for event in spans if event.get("cat") != "engine"]
    if not any(start <= event["ts"] <= end for event in others):
        raise CheckError(
            "The trace has events of the device, at the time of the steps.",
            f"It has {len(others)}, and none is within a second of them.",
        )
    lab.notes.append(f"{len(others)} events of the device")


class _CancelledError(BedplateError):
    pass


def _prompt(rig: Rig) -> list[int]:
    """It is shorter than a block, so that it is computed the same way every time."""
    return random_tokens(Random(0), rig.config, min(15, rig.config.settings.block_size - 1) or 1)


def _answers(rig: Rig) -> tuple[Tensor, Any]:
    """Return what a prompt's step gives, and what decode steps give."""
    prompt = _prompt(rig)
    return rig.engine.logits(prompt), rig.engine.generate([prompt], _PARAMS)[0].logprobs


def _require_same(after: tuple[Tensor, Any], before: tuple[Tensor, Any], when: str) -> None:
    if not torch.equal(after[0], before[0]):
        raise CheckError(
            f"{when}, a prompt's logits are bit-identical to those before.",
            f"They differ by up to {(after[0] - before[0]).abs().max():.2g}.",
        )
    if after[1] != before[1]:
        raise CheckError(
            f"{when}, decoding gives what it gave before.",
            "Its tokens or their probabilities differ.",
        )


def _watch_memory(parts: Parts) -> dict[str, weakref.ref[Tensor]]:
    """An opaque form cannot be watched, but a simulator counts its bytes."""
    found = {f"the weight {name}": each.data for name, each in parts.runner.model.weights.items()}
    if parts.cache.layout == PLAIN_LAYOUT:
        found |= {f"the keys of layer {i}": pair[0] for i, pair in enumerate(parts.cache.layers)}
    return {name: weakref.ref(x) for name, x in found.items() if isinstance(x, Tensor)}


def _require_released(
    watched: dict[str, weakref.ref[Tensor]], level: int, *, keeps_weights: bool
) -> None:
    gc.collect()
    for name, reference in watched.items():
        if reference() is not None and not (keeps_weights and name.startswith("the weight")):
            raise CheckError(
                f"In a sleep of level {level}, nothing refers to the released memory.",
                f"Something still holds {name}, whose address is stale after waking.",
                "Runner.release and Cache.close",
            )


def _require_freed(rig: Rig, level: int, awake_bytes: int) -> None:
    """A card's SDK may keep a workspace, so there only the weights and the cache must go."""
    spy, used = rig.spy, rig.engine.memory().used_bytes
    kept = used - spy.memory_at_start.used_bytes
    held = spy.weights_bytes + spy.cache_growth_bytes
    has_kept = kept > _KEPT_CONSTANTS_BYTES if active_device() else awake_bytes - used < 0.9 * held
    if has_kept:
        raise CheckError(
            f"A sleep of level {level} frees the device.",
            f"{format_bytes(kept)} is still in use.",
            "Ops.drop, and Runner.release, which should also drop the runner's own buffers",
        )
