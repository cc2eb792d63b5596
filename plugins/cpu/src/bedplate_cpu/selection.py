"""Selecting the wanted rows as early as can be, so that the last layer's MLP skips the others."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from bedplate_cpu.calls import Call
from bedplate_cpu.recording import IndexList, Recording, Result, Value

_TREAT_EACH_ROW_ALONE = (
    "activate",
    "add",
    "experts",
    "gate",
    "gather",
    "linear",
    "normalize",
    "route",
    "scale",
    "scale_features",
    "slotted_linear",
    "stacked_linear",
)


def select_early(recording: Recording) -> Recording:
    narrowed = _needed_only_in_wanted_rows(recording)
    calls: dict[Result, Call[Any]] = {}
    moved: dict[Result, Result] = {}
    selections: dict[Value, Value] = {}

    def follow(x: Value) -> Value:
        return replace(x, result=moved.get(x.result, x.result))

    def select(x: Value) -> Value:
        if x.result in narrowed:
            return follow(x)
        if x not in selections:
            result = Result(x.width, is_selected=True)
            calls[result] = Call("select_rows", x.width, {"x": x}, {"rows": IndexList.ROWS})
            selections[x] = Value(result, 0, x.width)
        return selections[x]

    for result, call in recording.calls.items():
        if _selects_wanted_rows(call) and (x := call.inputs["x"]).result in narrowed:
            moved[result] = moved[x.result]
            continue
        convert = select if result in narrowed else follow
        call = replace(call, inputs={name: convert(x) for name, x in call.inputs.items()})
        if result in narrowed:
            if "slots" in call.indices:
                call = replace(call, indices={"slots": IndexList.ROW_SLOTS})
            moved[result] = Result(result.width, is_selected=True)
        calls[moved.get(result, result)] = call
    return Recording(calls, follow(recording.logits))


def _needed_only_in_wanted_rows(recording: Recording) -> set[Result]:
    needed_whole = {recording.logits.result}
    narrowed: set[Result] = set()
    for result, call in reversed(recording.calls.items()):
        is_per_token = not result.is_selected and call.kernel in _TREAT_EACH_ROW_ALONE
        if is_per_token and "ids" not in call.indices and result not in needed_whole:
            narrowed.add(result)
        elif not _selects_wanted_rows(call):
            needed_whole.update(x.result for x in call.inputs.values())
    return narrowed


def _selects_wanted_rows(call: Call[Any]) -> bool:
    if call.kernel != "select_rows" or call.indices["rows"] is not IndexList.ROWS:
        return False
    x: Value = call.inputs["x"]
    return x.is_whole and not x.result.is_selected
