"""Which kernels are chosen, and what levels promise of one another."""

import os

import pytest
import torch

from bedplate.plugin import DeviceError, QuantizedWeight, Weight, WeightSpec
from bedplate_cpu import _native, levels
from support.blocks import KINDS, random_matrix
from support.cpu_ops import make_ops, packed, randn

# Each adds only instructions whose integer sums are exact.
SAME_BITS = {
    "amx": "avx512_vnni",
    "neon_dotprod": "neon",
    "neon_i8mm": "neon",
    "neon_bf16": "neon",
}
PAIRS = [pair for pair in SAME_BITS.items() if pair[0] in _native.supported_levels()]
# Below, at and past the tiles of vectors and of AMX.
ROWS = [1, 2, 3, 6, 7, 16, 17, 50]


def test_the_chosen_level_multiplies():
    """An emulation says which level it should get."""
    level = levels.choose_level("auto")
    assert level == os.environ.get("EXPECTED_LEVEL", _native.supported_levels()[-1])
    x, weight = randn(20, 200), randn(50, 200, seed=1)
    for arithmetic, tolerance in ("float32", 0.2), ("int16", 0.2), ("int8", 1):
        ops = make_ops(level, "bfloat16", arithmetic)
        actual = ops.linear(x, packed(ops, "linear", weight))
        torch.testing.assert_close(actual, x @ weight.T, rtol=0, atol=tolerance)


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
@pytest.mark.parametrize("form", ["int8", "int6", "int5", "int4", *KINDS])
def test_integer_products_have_the_bits_of_the_level_below(pair, form):
    def multiply(level):
        ops = make_ops(level, "bfloat16", "int8" if form in KINDS else form)
        if form in KINDS:
            spec = WeightSpec(name="weight", role="linear", shape=(85, 1280))
            stored = QuantizedWeight([random_matrix(form, *spec.shape)[0]]).to_portable()
            weight = Weight(spec=spec, data=ops.adopt(spec, stored))
        else:
            weight = packed(ops, "linear", randn(85, 1280, seed=1))
        return torch.cat([ops.linear(x, weight) for x in randn(sum(ROWS), 1280).split(ROWS)])

    assert torch.equal(*map(multiply, pair))


@pytest.fixture
def claim_amx(monkeypatch):
    """Make the processor seem to have AMX, with these kernels in its place."""

    def claim(make_executor):
        real, names = _native.Executor, ["portable", "avx512_vnni", "amx"]
        monkeypatch.setattr(_native, "supported_levels", lambda: names)
        monkeypatch.setattr(
            _native,
            "Executor",
            lambda name, threads: (make_executor if name == "amx" else real)("portable", threads),
        )

    return claim


def refuse(*_):
    raise ValueError("the system does not let this process use AMX")


def test_without_permission_the_level_below_is_taken(claim_amx, warnings):
    claim_amx(refuse)
    assert levels.choose_level("auto") == "avx512_vnni"
    [line] = warnings
    assert "does not let this process use AMX" in line
    with pytest.raises(DeviceError, match=r"cpu.kernels=amx cannot run: the system does not"):
        levels.choose_level("amx")


@pytest.mark.parametrize(("stored", "error"), [("int8", 1e-5), ("bfloat16", 0.01)])
def test_after_a_wrong_product_the_level_below_is_taken(
    claim_amx, warnings, monkeypatch, stored, error
):
    claim_amx(_native.Executor)
    assert levels.choose_level("auto") == "amx"
    multiply, errors = levels._multiply, iter([error, 0])
    monkeypatch.setattr(
        levels,
        "_multiply",
        lambda executor, its: multiply(executor, its) + (next(errors) if its.name == stored else 0),
    )
    assert levels.choose_level("auto") == "avx512_vnni"
    [line] = warnings
    assert f"a wrong product in {stored}" in line
