"""The kernel in which each row has its own slot's matrix."""

import pytest
import torch

from bedplate.plugin import AdapterSlots, Batch, Weight, WeightSpec
from bedplate_cpu import _native
from support.cpu_ops import make_ops, packed, randn

SLOTS, RANK = 3, 21


def make_slots(ops, role, values):
    spec = WeightSpec(name=role, role=role, shape=tuple(values.shape))
    weight = Weight(spec=spec, data=ops.pack(spec, torch.zeros_like(values)))
    for slot, matrix in enumerate(values):
        ops.write_slot(weight, slot, matrix)
    return weight


def select(ops, slots):
    adapters = ops.prepare_adapters(slots.tolist(), [])
    ops.select_adapters(Batch(**dict.fromkeys(Batch.__annotations__) | {"adapters": adapters}))


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-5), ("bfloat16", 2e-3)])
def test_each_row_gets_its_own_adapter(level, dtype, error, threads):
    ops = make_ops(level, dtype, threads=threads)
    # Values that float16 cannot hold as they are, in bands, and in a slot that is empty.
    down, up = randn(SLOTS, RANK, 75) * 1e-9, randn(SLOTS, RANK, 830) * 1e9
    up[0, 7:, :40], up[0, :5, 40:], down[0, :, :9], down[2], up[2] = 0, 0, 0, 0, 0
    slots = AdapterSlots(make_slots(ops, "adapter_down", down), make_slots(ops, "adapter_up", up))
    torch.testing.assert_close(ops.unpack(slots.up), up, rtol=error, atol=0)
    weight, table = packed(ops, "linear", randn(830, 75)), packed(ops, "embedding", randn(75, 830))
    x, ids, chosen = randn(40, 75), torch.arange(40) * 2 + 7, torch.arange(40) ** 2 // 7 % 4 - 1
    bases = ops.linear(x, weight), ops.embed_share(ids, table, 10)
    weight.adapters = table.embedding_adapters = slots
    select(ops, chosen)
    results = ops.linear(x, weight), ops.embed_share(ids, table, 10)
    one_hot = (ids[:, None] - 10 == torch.arange(75)).float()
    for inputs, base, result in zip((x, one_hot), bases, results, strict=True):
        change = torch.einsum("ti,tri,tro->to", inputs, down[chosen], up[chosen])
        assert (result - base - change * (chosen >= 0)[:, None]).abs().max() < error * change.max()
        assert torch.equal(result[chosen < 0], base[chosen < 0])
    for row in range(0, 40, 3):
        select(ops, chosen[row : row + 1])
        assert torch.equal(ops.linear(x[row : row + 1], weight)[0], results[0][row])
    select(ops, chosen[:0])
    assert ops.linear(x[:0], weight).shape == (0, 830)
    select(ops, torch.tensor([SLOTS]))
    with pytest.raises(ValueError, match="out of range"):
        ops.linear(x[:1], weight)


@pytest.mark.parametrize(
    ("slot", "bands", "size"),
    [(0, [(2, 0, 0)], 0), (3, [(2, 0, 0)], 0), (1, [(3, 0, 0)], 0), (1, [(1, 0, 0)], 0),
     (1, [(2, 3, 3)], 384), (1, [(2, -1, 1)], 128), (1, [(2, 0, 1)], 127)],
)  # fmt: skip
def test_a_slot_refuses_bands_that_do_not_fit(slot, bands, size):
    slots = _native.Slots(_native.Element.float32, 2, 20, 5)
    with pytest.raises(ValueError, match=r"slot|band"):
        slots.write(slot, bands, torch.zeros(size, dtype=torch.uint8).numpy(), 1)
