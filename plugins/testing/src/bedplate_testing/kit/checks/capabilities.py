"""What a device declares must work, and what it does not must be refused in plain words."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from bedplate.plugin import DTYPE_BYTES, Config, UnsupportedError
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.operands import Operands
from bedplate_testing.kit.playback import require_reference_logits
from bedplate_testing.kit.rig import Rig
from bedplate_testing.kit.spy import Parts
from bedplate_testing.kit.tolerance import to_host
from bedplate_testing.kit.verdict import CheckError, expecting


def check_capabilities(lab: Lab) -> None:
    offered = lab.capabilities
    choices: dict[str, tuple[Sequence[str], Sequence[str]]] = {
        "dtype": (offered.dtypes, list(DTYPE_BYTES)),
        "kv_cache_dtype": (offered.kv_cache_dtypes, [*DTYPE_BYTES, "fp8"]),
        "quantization": (offered.quantizations, ["int8", "int4"]),
    }
    for setting, (declared, known) in choices.items():
        for value in declared:
            _require_working(lab, setting, value)
        for value in known:
            if value not in declared:
                _require_refusal(lab, setting, value)
        lab.notes.append(f"{setting}: {', '.join(declared) or 'none declared'}")


def _require_working(lab: Lab, setting: str, value: str) -> None:
    expected = f"The engine starts with {setting}={value}, which the device declares."
    with expecting(expected):
        rig = _start_declared(lab, setting, value)
    if (settled := _settled(rig.config, setting)) != value:
        raise CheckError(expected, f"A plugin changed it to {settled}.")
    require_reference_logits(lab, rig, f"a model with {setting}={value}")
    if setting == "quantization" and rig.call(lambda parts: _keeps_every_digit(lab, parts)):
        raise CheckError(
            f"With quantization={value}, Ops.pack quantises linear weights.",
            "Ops.unpack gave back exactly what was packed, so the setting has no effect.",
        )


def _start_declared(lab: Lab, setting: str, value: str) -> Rig:
    """A runner may do less than its device, if it says so."""
    choice: dict[str, Any] = {setting: value, "warm_up": False}
    try:
        rig = lab.start(**choice)
        if (settled := _settled(rig.config, setting)) == value:
            return rig
        note = f"A runner changes {setting}={value} to {settled}"
    except UnsupportedError as refusal:
        note = f"A runner refuses {setting}={value}: {refusal}"
    rig = lab.start(**choice, runner=())
    if _settled(rig.config, setting) == value:
        lab.notes.append(note)
    return rig


def _require_refusal(lab: Lab, setting: str, value: str) -> None:
    """The core does the refusing, but not before the plugin's early hooks have seen the value."""
    expected = f"{setting}={value}, which is not declared, is adjusted or raises UnsupportedError."
    choice: dict[str, Any] = {setting: value, "warm_up": False, "enforce_eager": True}
    with expecting(expected), suppress(UnsupportedError):
        lab.start(**choice)


def _settled(config: Config, setting: str) -> object:
    return getattr(config.settings if setting == "quantization" else config, setting)


def _keeps_every_digit(lab: Lab, parts: Parts) -> bool:
    operands = Operands(parts, lab.oracle().ops)
    values = operands.values(128, 256)
    weight = operands.pack("linear", values.clone())
    return torch.equal(to_host(parts.ops.unpack(weight)), values)
