"""Memory: what is promised is there, and what is taken comes back."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from loguru import logger

from bedplate import SamplingParams
from bedplate.plugin import PLAIN_LAYOUT, OutOfMemoryError, format_bytes
from bedplate_testing.kit.blocks import make_mark
from bedplate_testing.kit.lab import Lab, tight_cache
from bedplate_testing.kit.spy import Parts, Spy
from bedplate_testing.kit.verdict import CheckError, expecting
from bedplate_testing.simulation import active_device

# Allocators round up, and a host's reading also moves with the interpreter.
_ROUNDING_BYTES = 16 << 20
# How far that reading may move from one engine to the next, should a limit keep the cache small.
_DRIFT_BYTES = 4 << 20
# Each tensor of a plain cache is then so large that a host's allocator returns it to the system.
_VISIBLE_CACHE_BYTES = 160 << 20
# A simulator counts exactly, but an SDK may keep a few constants. The weights are ten times this.
_KEPT_CONSTANTS_BYTES = 64 << 10


def check_budget(lab: Lab) -> None:
    with expecting("The engine starts with the cache that the device's budget allows."):
        rig = lab.full_rig()
    plan, spy = rig.engine.plan, rig.spy
    memory, share = spy.memory_at_budget, rig.config.settings.memory_utilization
    room = {
        "what other programs and the weights leave": (
            memory.free_bytes + memory.used_bytes - spy.weights_bytes
        ),
        f"the share that memory_utilization={share} allows": int(memory.total_bytes * share),
    }
    for name, size_bytes in room.items():
        if plan.budget.cache_bytes > size_bytes:
            raise CheckError(
                f"The budget for the cache is within {name}: {size_bytes:,} bytes.",
                f"It is {plan.budget.cache_bytes:,} bytes.",
                "bedplate_determine_memory",
            )

    taken_bytes = max(spy.cache_growth_bytes - _ROUNDING_BYTES, rig.call(_plain_bytes))
    if taken_bytes > plan.cache_bytes:
        raise CheckError(
            f"The cache takes the {plan.cache_bytes:,} bytes that were reported.",
            f"It takes at least {taken_bytes:,}.",
            "bedplate_cache_cost and Cache.size_bytes",
        )
    with expecting(f"The largest step runs beside a cache of {format_bytes(plan.cache_bytes)}."):
        rig.call(lambda parts: parts.run_step())


def check_close(lab: Lab) -> None:
    lab.stop()
    gc.collect()
    simulator = active_device()
    simulated_before = simulator.allocated_bytes if simulator else 0

    # Ask for the size, since a device may otherwise take only what these small limits need.
    wanted_bytes = min(_VISIBLE_CACHE_BYTES, lab.budget_bytes * 3 // 4)
    rig = lab.start(spy=Spy(None), kv_cache_memory_bytes=wanted_bytes, warm_up=False)
    lab.notes.append(f"With a cache of {format_bytes(rig.engine.plan.cache_bytes)}")
    rig.engine.generate([[1, 2, 3]], SamplingParams(max_tokens=3, ignore_eos=True))
    used_before = rig.spy.memory_at_start.used_bytes
    noticeable = rig.engine.plan.cache_bytes // 2
    used = rig.call(lambda parts: _fill_until(parts, used_before + noticeable))
    if used < used_before + noticeable:
        raise CheckError(
            f"The used memory rises when a cache of {format_bytes(2 * noticeable)} is filled.",
            f"It went from {used_before:,} to {used:,} bytes, so a leak would not show.",
            "Device.memory",
        )

    # `rig` still holds the cache and the runner: closing must not wait for the last reference.
    with _logged_errors() as errors:
        lab.stop()
    if errors:
        raise CheckError("The engine closes without an error.", f"It raised {errors[0]!r}.")
    gc.collect()
    if simulator:
        kept, allowed = simulator.allocated_bytes - simulated_before, _KEPT_CONSTANTS_BYTES
    else:
        # A closed device cannot be asked, but its successor can.
        successor = Spy(tight_cache)
        with suppress(OutOfMemoryError):  # A leak may leave it no room.
            lab.start(spy=successor, warm_up=False, enforce_eager=True)
        kept = successor.memory_at_start.used_bytes - used_before
        allowed = max(noticeable // 3, _DRIFT_BYTES)
    if kept > allowed:
        raise CheckError(
            f"Closing gives back the {format_bytes(used - used_before)} that the engine took.",
            f"{format_bytes(kept)} is still in use.",
        )


def _plain_bytes(parts: Parts) -> int:
    """An opaque layout cannot be weighed."""
    if parts.cache.layout != PLAIN_LAYOUT:
        return 0
    return sum(x.numel() * x.element_size() for layer in parts.cache.layers for x in layer)


def _fill_until(parts: Parts, used_bytes: int) -> int:
    """Return the used memory. A host counts a page only once it has been written."""
    if parts.device.memory().used_bytes < used_bytes:
        for layer in range(len(parts.cache.layers)):
            keys, values = make_mark(parts, layer, seed=0)
            for block in range(parts.cache.num_blocks):
                parts.cache.write_block(layer, block, keys, values)
    return parts.device.memory().used_bytes


@contextmanager
def _logged_errors() -> Iterator[list[BaseException | None]]:
    """An engine does not raise what goes wrong while it closes, but logs it."""
    errors: list[BaseException | None] = []
    sink = logger.add(
        lambda message: errors.extend(e.value for e in [message.record["exception"]] if e),
        level="ERROR",
    )
    try:
        yield errors
    finally:
        logger.remove(sink)
