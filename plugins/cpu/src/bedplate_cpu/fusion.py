"""Folding norms, activations and residual adds into the linear layers beside them.

Each fold saves a barrier and a trip through memory, and changes no bit of the result.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from bedplate_cpu import _native
from bedplate_cpu.calls import Call
from bedplate_cpu.recording import Recording, Result, Value


def fuse(recording: Recording) -> Recording:
    uses = Counter(x.result for call in recording.calls.values() for x in call.inputs.values())
    uses[recording.logits.result] += 1
    calls: dict[Result, Call[Any]] = {}
    for result, call in recording.calls.items():
        calls[result] = call
        for name, x in call.inputs.items():
            if x.is_whole and uses[x.result] == 1:
                fold = _FOLDS.get((calls[x.result].kernel, call.kernel))
                if fold and (fused := fold(calls[x.result], call, name)):
                    del calls[x.result]
                    calls[result] = fused
                    break
    return Recording(calls, recording.logits)


def _norm_into_linear(norm: Call[Value], linear: Call[Value], _: str) -> Call[Value] | None:
    weight = norm.constants["norm"][0]
    if len(weight) != norm.width or "groups" in norm.constants:
        return None
    constants = {**linear.constants, **norm.constants}
    return Call("linear", linear.width, norm.inputs, constants=constants)


def _activation_into_linear(linear: Call[Value], after: Call[Value], _: str) -> Call[Value] | None:
    # A gate and what it multiplies must be whole strips of one matrix.
    is_uneven = after.width % _native.STRIP or len(linear.constants["matrix"]) > 1
    if (
        (after.constants["gated"] and is_uneven)
        or "activation" in linear.constants
        or "residual" in linear.inputs
    ):
        return None
    constants = {**linear.constants, **after.constants}
    return Call("linear", after.width, linear.inputs, constants=constants)


def _add_into_linear(linear: Call[Value], add: Call[Value], name: str) -> Call[Value] | None:
    if "residual" in linear.inputs:
        return None
    inputs = {**linear.inputs, "residual": add.inputs["y" if name == "x" else "x"]}
    return Call("linear", linear.width, inputs, constants=linear.constants)


# By the kernels of a producer and of its only consumer. A fold is told which input joins them.
_FOLDS: dict[tuple[str, str], Callable[[Call[Value], Call[Value], str], Call[Value] | None]] = {
    ("normalize", "linear"): _norm_into_linear,
    ("linear", "activate"): _activation_into_linear,
    ("linear", "add"): _add_into_linear,
}
