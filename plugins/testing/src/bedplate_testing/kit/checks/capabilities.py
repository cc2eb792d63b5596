"""What a device declares must work, and what it does not must be refused in plain words."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from bedplate.plugin import DTYPE_BYTES, Config, UnsupportedError
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.playback import require_reference_logits
from bedplate_testing.kit.rig import Rig
from bedplate_testing.kit.spy import unpack_weights
from bedplate_testing.kit.tolerance import require_same_weight
from bedplate_testing.kit.verdict import CheckError, expecting


def check_capabilities(lab: Lab) -> None:
    offered = lab.capabilities
    choices: dict[str, tuple[Sequence[str], Sequence[str]]] = {
        "dtype": (offered.dtypes, list(DTYPE_BYTES)),
        "kv_cache_dtype": (offered.kv_cache_dtypes, [*DTYPE_BYTES, "fp8", "int8"]),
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
    if setting == "quantization":
        _require_quantised(lab, rig)
    require_reference_logits(lab, rig, f"a model with {setting}={value}")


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


def _require_quantised(lab: Lab, rig: Rig) -> None:
    """The logits are judged by the unpacked weights, so those are judged by the checkpoint's."""
    quantization, has_changed = rig.config.settings.quantization, False
    for name, unpacked in rig.call(unpack_weights).items():
        given = lab.oracle().weight(name)[: len(unpacked)]  # The oracle's rotary table is longer.
        expected = f"With quantization={quantization}, {name} comes back from unpack"
        require_same_weight(unpacked, given, rig.config, expected)
        has_changed |= name.endswith(".down") and not torch.equal(unpacked, given)
    if not has_changed:
        raise CheckError(
            f"With quantization={quantization}, Ops.pack quantises linear weights.",
            "Ops.unpack gave back exactly what was packed, so the setting has no effect.",
        )
