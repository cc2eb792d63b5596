import pytest
import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from support.cpu_ops import make_ops, packed, randn

ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
}


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=2e-6, atol=2e-6)


def inset(rows, width):
    """Return activations whose rows are not adjacent, with NaN all around them."""
    whole = torch.full((rows, width + 7), torch.nan)
    whole[:, 3:-4] = randn(rows, width)
    return whole[:, 3:-4]


@pytest.mark.parametrize(("runs", "size"), [(1, 1), (1, 67), (3, 20), (1, 576)])
def test_rms_norm(level, runs, size):
    ops, x, weight = make_ops(level), inset(5, runs * size), randn(size)
    expected = functional.rms_norm(x.double().reshape(5, runs, size), [size], weight.double(), 1e-5)
    assert_close(ops.rms_norm(x, packed(ops, "norm", weight), 1e-5), expected.flatten(1))


@pytest.mark.parametrize("size", [3, 67, 768])
def test_layer_norm(level, size):
    ops, x, weight, bias = make_ops(level), inset(5, size), randn(size), randn(size, seed=1)
    x += 2
    expected = functional.layer_norm(x.double(), [size], weight.double(), bias.double(), 1e-5)
    actual = ops.layer_norm(x, packed(ops, "norm", weight), packed(ops, "bias", bias), 1e-5)
    assert_close(actual, expected)


@pytest.mark.parametrize(("head_size", "size"), [(2, 2), (64, 64), (50, 38)])
def test_rotary(level, head_size, size):
    ops, x, positions = make_ops(level), inset(4, 3 * head_size), torch.tensor([9, 0, 3, 3])
    angles = randn(10, size // 2)
    table = packed(ops, "rotary_table", torch.cat([angles.cos(), angles.sin()], dim=1))
    expected = x.reshape(4, 3, head_size).clone()
    doubled = angles[positions].repeat(1, 2)
    turning = expected[..., :size]
    turning[:] = apply_rotary_pos_emb(turning, turning, doubled.cos(), doubled.sin())[0]
    assert_close(ops.rotary(x, positions, table, head_size), expected.flatten(1))


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations(level, kind):
    ops = make_ops(level)
    extremes = torch.tensor([-1e30, -1e4, -90, 0, 1e-30, 90, 1e4, 1e30])
    x = torch.cat([torch.linspace(-12, 12, 1001), extremes])[None]
    assert_close(ops.activation(x, kind), ACTIVATIONS[kind](x.double()))
    assert ops.activation(torch.tensor([[torch.nan]]), kind).isnan().all()

    both = inset(3, 2 * 21)
    gate, up = both.double().chunk(2, dim=1)
    assert_close(ops.gated_activation(both, kind), ACTIVATIONS[kind](gate) * up)


def test_add_and_select(level):
    ops, x, y, rows = make_ops(level), inset(5, 19), randn(19, 5).T, torch.tensor([1, 4])
    assert torch.equal(ops.add(x, y), x + y)
    assert torch.equal(ops.select_rows(x, rows), x[rows])
