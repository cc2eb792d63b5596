import pytest
import torch

from bedplate.plugin import PortableWeight, Weight, WeightSpec
from support.cpu_ops import make_ops, packed, randn

FORMATS = [
    ("float32", "float32"),
    ("bfloat16", "float32"),
    ("float16", "float32"),
    ("bfloat16", "int16"),
]
QUANTISED = [("bfloat16", "int8"), ("float16", "int6"), ("float32", "int5"), ("float32", "int4")]
# Rows, outputs and inputs: below, at and past a tile, a strip, a segment and a staged block.
SHAPES = [(1, 1, 1), (2, 17, 3), (5, 48, 31), (7, 130, 64), (13, 200, 1025), (401, 70, 2100)]


@pytest.fixture(params=FORMATS, ids="-".join)
def form(request):
    return request.param


@pytest.fixture(params=FORMATS + QUANTISED, ids="-".join)
def any_form(request):
    return request.param


def rounded(tensor, dtype):
    return tensor.to(getattr(torch, dtype)).double()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_linear_matches_float64(level, form, shape):
    rows, outputs, inputs = shape
    ops = make_ops(level, *form)
    x, weight, bias = randn(rows, inputs), randn(outputs, inputs, seed=1), randn(outputs, seed=2)
    actual = ops.linear(x, packed(ops, "linear", weight), packed(ops, "bias", bias))
    expected = x.double() @ rounded(weight, form[0]).T + bias
    # Rounding to int16 adds 0.0003 of a typical output, so this is seven deviations.
    tolerance = inputs**0.5 * (2e-3 if form[1] == "int16" else 2e-5)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


def test_a_row_has_the_same_bits_in_any_company_on_any_threads(level, any_form):
    x, weight = randn(200, 1100), randn(100, 1100, seed=1)
    ops = make_ops(level, *any_form, threads=1)
    matrix = packed(ops, "linear", weight)
    alone = torch.cat([ops.linear(row[None], matrix) for row in x])
    for threads in (1, 2, 3, 8):
        ops = make_ops(level, *any_form, threads=threads)
        for count in (2, 3, 4, 5, 6, 7, 8, 17, 25, 49, 200):
            assert torch.equal(ops.linear(x[:count], matrix), alone[:count])


@pytest.mark.parametrize("inputs", [2, 3, 1024, 5000])
@pytest.mark.parametrize("size", [1e-18, 1.0, 1e15])
def test_integer_sums_do_not_overflow_when_a_row_meets_itself(level, inputs, size):
    ops = make_ops(level, "bfloat16", "int16")
    x = torch.stack([torch.ones(inputs), -torch.ones(inputs), randn(inputs)]) * size
    x = x.bfloat16().float()
    actual = ops.linear(x, packed(ops, "linear", x)).double()
    expected = x.double() @ x.double().T
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3 * expected.abs().max().item())


@pytest.mark.parametrize("inputs", [5, 64, 1030, 1100])
@pytest.mark.parametrize("arithmetic", ["int16", "int6", "int5", "int4"])
def test_the_largest_inputs_meet_the_largest_weights_alike_in_any_company(
    level, arithmetic, inputs
):
    """Products of many rows may add the two, and then the sum must fit their type."""
    generator = torch.Generator().manual_seed(0)
    spikes = torch.eye(inputs)[torch.randint(inputs, (120,), generator=generator)]
    spikes[:10] = torch.eye(inputs)[torch.arange(10) % 5]
    x = spikes * randn(120, 1).sign()
    x[60:] += randn(60, inputs).sign()
    ops = make_ops(level, "bfloat16", arithmetic, threads=1)
    matrix = packed(ops, "linear", x + randn(120, inputs, seed=1) / 100)
    assert torch.equal(
        ops.linear(x, matrix), torch.cat([ops.linear(row[None], matrix) for row in x])
    )


def test_saved_weights_may_fill_an_int16(level):
    ops, x = make_ops(level, "bfloat16", "int16"), randn(100, 1100)
    values = (randn(70, 1100, seed=1) * 300).short()
    values[[0, 17, 40, 69], [0, 3, 1027, 1098]] = torch.tensor(
        [32767, -32767, 32767, 20000]
    ).short()
    saved = PortableWeight(
        scheme="row-scaled", tensors={"weight": values, "scales": torch.ones(70)}
    )
    spec = WeightSpec(name="weight", role="linear", shape=(70, 1100))
    matrix = Weight(spec=spec, data=ops.adopt(spec, saved))
    actual = ops.linear(x, matrix)
    assert torch.equal(actual, torch.cat([ops.linear(row[None], matrix) for row in x]))
    torch.testing.assert_close(actual.double(), x.double() @ values.double().T, rtol=0, atol=50)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("arithmetic", ["int16", "int8", "int4"])
def test_huge_and_tiny_channels_cost_no_accuracy(level, arithmetic, seed):
    """The factors cancel: an input's in its column, and an output's in whatever reads that."""
    generator = torch.Generator().manual_seed(seed)

    def factors(count):
        shifts = torch.randint(6, 21, (count,), generator=generator)
        shifts *= torch.randint(2, (count,), generator=generator) * 2 - 1
        return 2.0 ** (shifts * (torch.rand(count, generator=generator) < 0.05))

    def error(inputs, outputs):
        actual = ops.linear(x * inputs, packed(ops, "linear", weight / inputs * outputs[:, None]))
        return (actual / outputs - x.double() @ weight.double().T).norm()

    ops = make_ops(level, "bfloat16", arithmetic)
    x, weight = randn(20, 300, seed=seed), randn(200, 300, seed=seed + 1).bfloat16().float()
    assert error(factors(300), factors(200)) < 1.2 * error(torch.ones(300), torch.ones(200))


def test_a_huge_input_that_no_output_reads_changes_nothing(level, any_form):
    ops, x, weight = make_ops(level, *any_form), randn(3, 70), randn(20, 70)
    weight[:, 9] = x[:, 9] = 0
    matrix = packed(ops, "linear", weight)
    expected = ops.linear(x, matrix)
    x[0, 9] = 1e6
    assert torch.equal(ops.linear(x, matrix), expected)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_value_spoils_its_own_row_and_no_other(level, any_form, poison):
    ops = make_ops(level, *any_form)
    x = randn(3, 70)
    x[1, 40] = poison
    x[2] = 0
    out = ops.linear(x, packed(ops, "linear", randn(20, 70)))
    assert out[0].isfinite().all()
    assert not out[1].isfinite().any()
    assert not out[2].any()


def test_no_rows_give_no_logits(level):
    ops = make_ops(level)
    assert ops.logits(torch.empty(0, 8), packed(ops, "head", randn(20, 8))).shape == (0, 20)


@pytest.mark.parametrize("role", ["embedding", "head"])
def test_packed_rows_can_be_read_back(level, form, role):
    ops = make_ops(level, *form)
    table = randn(37, 51)
    weight, ids = packed(ops, role, table), torch.tensor([36, 0, 16, 16])
    is_scaled = form[1] == "int16" and role == "head"
    torch.testing.assert_close(
        ops.unpack(weight).double(), rounded(table, form[0]), rtol=0, atol=2e-4 if is_scaled else 0
    )
    assert torch.equal(ops.embed(ids, weight), ops.unpack(weight)[ids])


def test_every_finite_float16_survives_packing(level):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    table = values[values.isfinite()].reshape(-1, 64)
    ops = make_ops(level, "float16")
    assert torch.equal(ops.unpack(packed(ops, "linear", table)), table.float())
