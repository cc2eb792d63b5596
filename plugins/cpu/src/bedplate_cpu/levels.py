"""Chooses the instruction set whose kernels run."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from bedplate.plugin import DeviceError, Logger
from bedplate_cpu import _native
from bedplate_cpu._native import Element, Format

_log = Logger("cpu")

_BELOW_AMX = "avx512_vnni"
# More than one tile in each direction.
_ROWS, _OUTPUTS, _INPUTS = 20, 80, 160


def choose_level(wanted: str) -> str:
    """Return the level for the option `cpu.kernels`, or raise `DeviceError`."""
    levels = _native.supported_levels()
    level = levels[-1] if wanted == "auto" else wanted
    if level not in levels:
        raise DeviceError(
            f"This processor cannot run cpu.kernels={wanted}. Choose from: {', '.join(levels)}."
        )
    if level != "amx" or (fault := _find_amx_fault()) is None:
        return level
    if wanted == "amx":
        raise DeviceError(f"cpu.kernels=amx cannot run: {fault}. Choose {_BELOW_AMX}.")
    _log.warning(f"The kernels are {_BELOW_AMX}, and leave AMX idle: {fault}.")
    return _BELOW_AMX


def _find_amx_fault() -> str | None:
    """Ask for the system's permission, and compare small products with the plain kernels'."""
    try:
        tiles = _native.Executor("amx", 1)
    except ValueError as error:
        return str(error)
    plain = _native.Executor(_BELOW_AMX, 1)
    for stored, tolerance in (Format.int8, 0), (Format.bfloat16, 1e-3):
        if not (abs(_multiply(tiles, stored) - _multiply(plain, stored)) <= tolerance).all():
            return f"it gives a wrong product in {stored.name}"
    return None


def _multiply(executor: _native.Executor, stored: Format) -> NDArray[np.float32]:
    draws = np.random.default_rng(0)
    x, weight = (draws.standard_normal((n, _INPUTS), np.float32) for n in (_ROWS, _OUTPUTS))
    storage = np.zeros(_native.matrix_bytes(stored, _OUTPUTS, _INPUTS), np.uint8)
    matrix = _native.Matrix(stored, _OUTPUTS, _INPUTS, storage)
    executor.pack(matrix, weight.reshape(-1).view(np.uint8), Element.float32)
    out, program = np.empty((_ROWS, _OUTPUTS), np.float32), _native.Program()
    program.linear((0, 0, _OUTPUTS), (1, 0, _INPUTS), [matrix])
    program.run(executor, [out, x], [], None)
    return out
