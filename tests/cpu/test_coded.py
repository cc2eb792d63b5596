"""Weights that keep their published codes, against the `gguf` package, torch and float64."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch

from bedplate.plugin import (
    ExpertsSpec,
    Plane,
    QuantizedMatrix,
    QuantizedWeight,
    Weight,
    WeightSpec,
)
from bedplate.reference.ops import ReferenceOps
from bedplate_cpu import _native
from bedplate_cpu.codings import choose_coding
from support.blocks import KINDS, random_matrix
from support.blocks import random_bytes as file_bytes
from support.cpu_ops import make_config, make_ops, packed, randn

# Even rounding of normal values to 8 bits, 32 at a time, makes an error of 0.006.
INPUT_ERROR = 0.008


def random_bytes(*shape, seed=0):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.manual_seed(seed))


def float8(outputs, inputs, seed=0):
    codes = random_bytes(outputs, inputs // 128, 128, seed=seed)
    codes[codes & 127 == 127] = 0  # NaN
    scales = randn(outputs, inputs // 128, 1, seed=seed).abs() / 100
    levels = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).tolist()
    matrix = QuantizedMatrix(
        planes=(Plane(data=codes, bits=8),), levels=tuple(levels), scales=scales
    )
    return matrix, (codes.view(torch.float8_e4m3fn).float() * scales).flatten(1)


def with_zeros(bits, dtype, outputs, inputs, seed=0):
    """As AWQ and GPTQ have them: neighbouring codes in a byte, and a zero for each group."""
    data = random_bytes(outputs, inputs // 128, 16 * bits, seed=seed)
    codes = torch.stack([data >> at & (1 << bits) - 1 for at in range(0, 8, bits)], dim=-1)
    zeros = (random_bytes(outputs, inputs // 128, 1, seed=seed + 1) >> 8 - bits).int()
    scales, half = randn(outputs, inputs // 128, 1, seed=seed).to(dtype), 1 << bits - 1
    matrix = QuantizedMatrix(
        planes=(Plane(data=data, bits=bits),),
        levels=tuple(range(-half, half)),
        scales=scales,
        zeros=(zeros - half).to(torch.int8),
    )
    return matrix, ((codes.flatten(2) - zeros) * scales.float()).flatten(1)


MAKERS = {
    **{name: partial(random_matrix, name) for name in KINDS},
    "float8": float8,
    "zeros2": partial(with_zeros, 2, torch.float16),
    "zeros4": partial(with_zeros, 4, torch.bfloat16),
    "zeros8": partial(with_zeros, 8, torch.float16),
}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def adopted(ops, *parts, role="linear", count=None):
    rows, inputs = sum(part.shape[0] for part in parts), parts[0].shape[1]
    shape = (count, rows // count, inputs) if count else (rows, inputs)
    spec = WeightSpec(name="weight", role="stack" if count else role, shape=shape)
    data = ops.adopt(spec, QuantizedWeight(parts).to_portable())
    assert data is not None
    return Weight(spec=spec, data=data)


def assert_product(actual, x, values):
    """Each output is within what rounding the activations explains."""
    expected = x.double() @ values.double().T
    noise = INPUT_ERROR * x.double().square().mean(1, keepdim=True).sqrt() * values.norm(dim=1)
    assert ((actual - expected).abs() <= 5 * noise).all()


def test_a_matrix_keeps_its_exact_values(level, make):
    ops = make_ops(level)
    matrix, values = make(37, 768)
    assert torch.equal(matrix.values(), values)
    weight = adopted(ops, matrix, role="head")
    assert torch.equal(ops.unpack(weight), values)
    assert torch.equal(ops.embed(torch.tensor([36, 0, 17]), weight), values[[36, 0, 17]])


# Rows, outputs and inputs: below, at and past a tile, a strip, a panel and a block of rows.
@pytest.mark.parametrize(
    "shape", [(1, 1, 256), (2, 300, 512), (5, 17, 256), (200, 70, 2304)], ids=str
)
def test_linear_is_the_product_with_those_values(level, make, shape):
    rows, outputs, inputs = shape
    ops, x, (matrix, values) = make_ops(level), randn(rows, inputs), make(outputs, inputs)
    assert_product(ops.linear(x, adopted(ops, matrix)), x, values)


@pytest.mark.parametrize("inputs", [32, 96, 288])
def test_a_matrix_may_end_in_half_of_a_staged_block(level, inputs):
    ops, (matrix, values) = make_ops(level), random_matrix("Q5_1", 20, inputs)
    for x in randn(1, inputs), randn(7, inputs):
        assert_product(ops.linear(x, adopted(ops, matrix)), x, values)


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(level, make):
    x, (matrix, _) = randn(70, 1280), make(90, 1280)
    ops = make_ops(level)
    whole = ops.linear(x, adopted(ops, matrix))
    for threads in 1, 3:
        ops = make_ops(level, threads=threads)
        weight = adopted(ops, matrix)
        pieces = [ops.linear(piece, weight) for piece in x.split([1, 2, 3, 4, 5, 7, 48])]
        assert torch.equal(torch.cat(pieces), whole)


@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_sums_do_not_overflow(level, make, byte):
    """Inputs of one size are rounded exactly, so only float32 is left to differ."""
    ops, (matrix, _) = make_ops(level), make(16, 256)
    if len(matrix.levels) == 256 and matrix.levels[255] != matrix.levels[255]:
        byte &= 0xFE  # NaN
    planes = [dataclasses.replace(x, data=torch.full_like(x.data, byte)) for x in matrix.planes]
    matrix = dataclasses.replace(matrix, planes=tuple(planes))
    x, values = torch.tensor([[1.0], [-1], [3e4]]).expand(3, 256), matrix.values().double()
    weight = adopted(ops, matrix)
    for rows in x, x[:1]:
        error = (ops.linear(rows, weight) - rows.double() @ values.T).abs()
        assert (error <= 1e-5 * rows[:, :1].abs() * (values.abs().sum(1) + 1)).all()


def test_float32_scales_leave_no_residue_in_a_sum_of_zeros(level):
    ops, (matrix, _) = make_ops(level), with_zeros(8, torch.float32, 16, 256)
    planes = (Plane(data=torch.full_like(matrix.planes[0].data, 128), bits=8),)
    weight = adopted(ops, dataclasses.replace(matrix, planes=planes, zeros=None))
    assert not ops.linear(randn(4, 256), weight).any()


def test_a_nan_stays_in_its_own_row(level, make):
    ops, x = make_ops(level), randn(4, 256)
    x[2, 100] = torch.nan
    found = ops.linear(x, adopted(ops, make(20, 256)[0])).isnan()
    assert found.all(dim=1).tolist() == found.any(dim=1).tolist() == [False, False, True, False]


def test_any_choice_of_rows_and_columns_is_exact(level, make):
    ops, (matrix, values) = make_ops(level), make(40, 1024)
    generator = torch.manual_seed(0)
    rows = torch.randperm(40, generator=generator)[:23]
    for columns in torch.randperm(1024, generator=generator)[:300], torch.arange(200, 700):
        chosen, expected = (
            matrix.select_rows(rows).select_columns(columns),
            values[rows][:, columns],
        )
        weight, x = adopted(ops, chosen), randn(3, len(columns))
        assert torch.equal(chosen.values(), expected)
        assert torch.equal(ops.unpack(weight), expected)
        assert_product(ops.linear(x, weight), x, expected)


def test_a_cut_between_blocks_stores_nothing_extra(make):
    half = make(4, 1024)[0].select_columns(torch.arange(512, 1024))
    assert (half.num_columns, half.positions) == (512, None)


def test_a_weight_is_exported_whole_and_adopted_alike(make):
    ops, (matrix, values), x = make_ops("portable"), make(21, 512), randn(3, 400)
    columns = torch.randperm(512, generator=torch.manual_seed(0))[:400]
    weight = adopted(ops, matrix.select_columns(columns), randn(5, 400).bfloat16())
    portable = ops.export(weight)
    exported = QuantizedWeight.from_portable(portable, weight.spec.shape)
    assert torch.equal(exported.values()[:21], values[:, columns])
    again = Weight(spec=weight.spec, data=ops.adopt(weight.spec, portable))
    assert torch.equal(ops.linear(x, again), ops.linear(x, weight))


def test_parts_may_differ_in_type_and_end_within_a_strip(level):
    ops, x, plain = make_ops(level), randn(9, 256), randn(3, 256).half()
    sizes = [("Q4_K", 32), ("Q4_K", 7), ("Q4_K", 16), ("Q6_K", 18)]
    matrices, values = zip(
        *(random_matrix(*each, 256, seed=n) for n, each in enumerate(sizes)), strict=True
    )
    weight, values = adopted(ops, *matrices, plain), torch.cat([*values, plain.float()])
    assert [part.outputs for part in weight.data.parts] == [39, 16, 18, 3]
    assert torch.equal(ops.unpack(weight), values)
    bias = randn(76, seed=1)
    assert_product(ops.linear(x, weight, packed(ops, "bias", bias)) - bias, x, values)


@pytest.mark.parametrize("kinds", [("Q4_0", "Q4_0"), ("Q4_0", "Q8_0")], ids=["alike", "mixed"])
@pytest.mark.parametrize("rows", [1, 30])
def test_experts_match_the_reference(level, kinds, rows):
    ops, reference = make_ops(level, threads=3), ReferenceOps("cpu", make_config())
    spec, x = ExpertsSpec(num_experts=3, top_k=2, intermediate_size=64), randn(rows, 96)
    gate_up = [random_matrix(kinds[n % 2], 64, 96, seed=n) for n in range(6)]
    # The second expert's matrix is in two parts.
    down = [random_matrix(kinds[0], 120, 64, seed=7), random_matrix(kinds[1], 168, 64, seed=8)]
    ours = [adopted(ops, *(pair[0] for pair in each), count=3) for each in (gate_up, down)]
    plain = [
        packed(reference, "stack", torch.cat([pair[1] for pair in each]).view(weight.spec.shape))
        for each, weight in zip((gate_up, down), ours, strict=True)
    ]
    routing = reference.route(x, packed(reference, "router", randn(3, 96)), None, spec)
    expected = reference.experts(x, routing, *plain, "silu", spec)
    actual = ops.experts(x, routing, *ours, "silu", spec)
    assert (actual - expected).norm() < 2 * INPUT_ERROR * expected.norm()
    x = randn(rows, 3 * 64)
    expected = reference.stacked_linear(x, plain[1])
    assert (ops.stacked_linear(x, ours[1]) - expected).norm() < INPUT_ERROR * expected.norm()


@pytest.mark.parametrize("name", KINDS)
def test_a_packed_type_is_about_as_small_as_its_file(name):
    coding = choose_coding(random_matrix(name, 16, 2048)[0])
    assert coding.native.strip_bytes <= 1.07 * file_bytes(name, 16, 2048).size


def test_a_description_without_a_form_is_declined():
    ops, (matrix, _) = make_ops("portable"), random_matrix("IQ4_NL", 4, 64)
    spec = WeightSpec(name="weight", role="linear", shape=(4, 64))
    halves = dataclasses.replace(matrix, levels=tuple(x / 2 for x in matrix.levels))
    fine = dataclasses.replace(matrix, subscales=torch.ones(4, 2, 4, dtype=torch.int8))
    for each in halves, fine:
        assert ops.adopt(spec, QuantizedWeight([each]).to_portable()) is None


def coding(block=32, columns=32, positions=(), factors=(False,) * 4):
    form, element = _native.Form.bits4, _native.Element.float16
    return _native.Coding(form, block, columns, element, 8, [0] * 16, factors, False, positions)


def pack_codes(plane=(2, 1, 16), bits=4, span=1, scales=(2, 1, 2), factors=(None,) * 4):
    target = _native.Matrix(coding(), 2, np.zeros(coding().strip_bytes, np.uint8))
    planes = [(np.zeros(plane, np.uint8), bits, span)]
    make_ops("portable").executor.pack_codes(target, planes, np.zeros(scales, np.uint8), factors, 0)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (partial(coding, block=96, columns=96), "whole blocks"),
        (partial(coding, columns=48), "whole blocks"),
        (partial(coding, positions=[32]), "outside"),
        (lambda: _native.Matrix(coding(), 17, np.zeros(coding().strip_bytes, np.uint8)), "size"),
        (partial(pack_codes, plane=(1, 1, 16)), "each output"),
        (partial(pack_codes, plane=(2, 1, 8)), "a block's codes"),
        (partial(pack_codes, span=32), "a block's codes"),
        (partial(pack_codes, plane=(2, 1, 32), bits=8), "too many bits"),
        (partial(pack_codes, scales=(2, 1, 1)), "wrong size"),
        (partial(pack_codes, factors=[np.zeros((2, 1, 2), np.uint8)] * 4), "not those"),
    ],
)
def test_nothing_makes_a_kernel_leave_its_arguments(mistake, words):
    with pytest.raises(ValueError, match=words):
        mistake()
