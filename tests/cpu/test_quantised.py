"""The formats of 4 to 8 bits, against float64."""

import pytest
import torch

from bedplate import Engine
from bedplate.plugin import PortableWeight, Weight, WeightSpec
from support.checkpoints import FAMILIES, make_checkpoint
from support.cpu_ops import make_ops, packed, randn
from support.oracle import mean_kl, oracle_logits
from support.simulated import inspecting, report_of

# Rows, outputs and inputs: below, at and past a tile, a strip, a group, a block and a segment.
SHAPES = [(1, 1, 1), (2, 17, 3), (5, 48, 31), (7, 130, 64), (13, 200, 1025), (401, 70, 2100)]
# For normal values, 8 bits have 35 to 40 even steps to a deviation, which leave an error of 0.008.
# The best levels for 6, 5 and 4 bits leave 0.025, 0.050 and 0.097 (Max, 1960).
WEIGHT_ERRORS = {"int8": 0.01, "int6": 0.028, "int5": 0.054, "int4": 0.102}
INPUT_ERROR = 0.008


@pytest.fixture(params=WEIGHT_ERRORS)
def quantization(request):
    return request.param


def error_of(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def hadamard(size):
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    return matrix


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_linear_is_the_product_with_the_stored_weights(level, quantization, shape):
    rows, outputs, inputs = shape
    ops = make_ops(level, "float32", quantization)
    x, weight, bias = randn(rows, inputs), randn(outputs, inputs, seed=1), randn(outputs, seed=2)
    matrix = packed(ops, "linear", weight)
    stored = ops.unpack(matrix).double()
    assert error_of(stored, weight.double()) < WEIGHT_ERRORS[quantization]
    actual = ops.linear(x, matrix, packed(ops, "bias", bias))
    expected = x.double() @ stored.T + bias
    torch.testing.assert_close(
        actual.double(), expected, rtol=0, atol=6 * INPUT_ERROR * inputs**0.5
    )


@pytest.mark.parametrize("size", [1e-6, 1.0, 1e12])
def test_integer_sums_do_not_overflow_when_a_row_meets_itself(level, quantization, size):
    """The rows are the worst cases of the sums, both as they are and once they are rotated."""
    generator = torch.Generator().manual_seed(0)
    patterns = torch.cat(
        [
            torch.ones(1, 64),
            (torch.arange(64) % 4 < 2)[None].float(),
            (torch.arange(64) < 2)[None].float(),
            torch.randint(2, (20, 64), generator=generator) * 2.0 - 1,
            torch.randint(3, (20, 64), generator=generator) - 1.0,
            randn(20, 64),
        ]
    )
    x = torch.cat([patterns, patterns @ hadamard(64) / 8]).repeat(1, 40) * size
    x = torch.cat([x, -x])
    ops = make_ops(level, "float32", quantization)
    matrix = packed(ops, "linear", x)
    expected = x.double() @ ops.unpack(matrix).double().T
    lengths = x.double().norm(dim=1)
    errors = (ops.linear(x, matrix) - expected) / lengths / lengths[:, None]
    assert errors.abs().max() < 2 * INPUT_ERROR


def test_at_8_bits_an_outlier_does_not_drown_the_other_inputs(level):
    x, weight = randn(50, 64), randn(100, 64, seed=1)
    x[:, 5], weight[:, 5] = 30, 0
    ops = make_ops(level, "float32", "int8")
    # A step of 30 / 127 would alone make an error of 0.068.
    actual = ops.linear(x, packed(ops, "linear", weight))
    assert error_of(actual, x.double() @ weight.double().T) < 0.04


def test_at_4_bits_a_column_of_small_weights_keeps_its_precision(level):
    weight = randn(200, 128)
    weight[:, 7] /= 1000
    weight[:, 8] = 0
    ops = make_ops(level, "float32", "int4")
    stored = ops.unpack(packed(ops, "linear", weight))
    assert error_of(stored[:, 7], weight[:, 7].double()) < 0.11
    assert stored[:, 8].abs().max() < 1e-15


def test_a_row_that_is_mostly_one_weight_is_not_clipped(level, quantization):
    weight = randn(20, 4096) / 100
    weight[range(20), range(0, 4000, 200)] = 30
    weight = torch.cat([weight, randn(500, 4096)])  # These decide the input scales.
    ops = make_ops(level, "float32", quantization)
    stored = ops.unpack(packed(ops, "linear", weight))
    assert (stored[:20].amax(dim=1) / 30 - 1).abs().max() < 0.06


def test_a_matrix_that_the_first_release_saved_is_multiplied_as_it_stands(level):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (70, 192), generator=generator, dtype=torch.uint8)
    scales, input_scales = randn(70, 6).bfloat16(), randn(150).abs() + 1
    tensors = {"weight": codes[:, 0::2] | codes[:, 1::2] << 4, "scales": scales}
    saved = PortableWeight(scheme="grouped-int4", tensors=tensors | {"input_scales": input_scales})
    ops = make_ops(level, "float32", "int4")
    spec = WeightSpec(name="weight", role="linear", shape=(70, 150))
    weight = Weight(spec=spec, data=ops.adopt(spec, saved))
    values = ((codes - 8.0) * scales.float().repeat_interleave(32, dim=1))[:, :150] * input_scales
    for rows in 1, 3, 20:
        x = randn(rows, 150)
        assert error_of(ops.linear(x, weight), x.double() @ values.double().T) < INPUT_ERROR
    assert all(
        torch.equal(x, saved.tensors[name]) for name, x in ops.export(weight).tensors.items()
    )


def test_packing_does_not_depend_on_the_threads(level, quantization):
    weight = randn(70, 200)
    first, *others = (
        (ops := make_ops(level, "bfloat16", quantization, threads)).unpack(
            packed(ops, "linear", weight)
        )
        for threads in (1, 2, 3, 16)
    )
    assert all(torch.equal(first, other) for other in others)


def test_a_bad_weight_is_not_hidden(level, quantization):
    weight = randn(20, 70)
    weight[3, 66] = torch.nan
    ops = make_ops(level, "float32", quantization)
    assert ops.linear(randn(2, 70), packed(ops, "linear", weight))[:, 3].isnan().all()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_stays_close_to_transformers(tmp_path, family, level):
    sizes = {"n_embd": 72} if family == "gpt2" else {"hidden_size": 72, "intermediate_size": 100}
    folder = make_checkpoint(tmp_path, family, dtype="bfloat16", **sizes)
    tokens = [(37 * i + i * i) % 300 for i in range(200)]
    expected = oracle_logits(folder, tokens)
    for quantization, most_kl in {"int8": 0.005, "int6": 0.04, "int4": 0.21}.items():
        with Engine(
            folder, device="cpu", quantization=quantization, options={"cpu.kernels": level}
        ) as engine:
            assert engine.plan.facts["weights"].startswith(quantization)
            assert mean_kl(expected, engine.logits(tokens)) < most_kl


def test_the_weights_shrink(tmp_path):
    folder = make_checkpoint(tmp_path, dtype="bfloat16", hidden_size=1024, intermediate_size=2048)

    # Resident memory would also count whatever the allocator keeps of the loading.
    def weigh(config, runner):
        whole = (weight.data for weight in runner.model.weights.values())
        held = (part for data in whole for part in getattr(data, "parts", [data]))
        return sum(getattr(data, "storage", data).nbytes for data in held)

    sizes = {
        name: report_of(
            Engine(folder, device="cpu", quantization=name, plugins=[inspecting(weigh)])
        )
        for name in (None, "int8", "int4")
    }
    assert sizes["int8"] < 0.6 * sizes[None]
    assert sizes["int4"] < 0.4 * sizes[None]
