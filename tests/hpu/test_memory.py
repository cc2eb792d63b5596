"""The budget and the cache's layout. The figures are those of vllm-gaudi for Llama 3 8B."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bedplate_hpu.budget import itemise_memory
from bedplate_hpu.cache import HpuCache, cache_cost

GIB = 1 << 30


def budget(**changes):
    figures = {
        "total_bytes": 96 * GIB,
        "free_bytes": 80 * GIB,
        "weights_bytes": 15 * GIB,
        "activation_bytes": 0,
        "utilization": 0.9,
        "graph_reserve": 0.1,
    }
    return itemise_memory(**figures | changes)


def test_the_budget_pays_for_graphs_and_the_pad_block(make_config):
    cost = cache_cost(make_config())
    assert cost.bytes_per_block == cost.fixed_bytes == 16 << 20
    assert budget().cache_bytes - cost.fixed_bytes == 69_561_692_979
    assert cost.blocks_within(budget().cache_bytes) == 4146
    assert cost.blocks_within(budget(graph_reserve=0).cache_bytes) == 4607


def test_activations_come_off_what_is_free():
    measured = budget(free_bytes=82 * GIB, weights_bytes=13 * GIB, activation_bytes=2 * GIB)
    assert measured.cache_bytes == budget().cache_bytes
    assert [item.name for item in measured.items] == [
        "weights",
        "runtime",
        "activations",
        "left by memory_utilization",
        "graph reserve",
    ]


@settings(derandomize=True)
@given(
    free_bytes=st.integers(0, 81 * GIB),
    activation_bytes=st.integers(0, 96 * GIB),
    utilization=st.floats(0, 1, exclude_min=True),
    graph_reserve=st.floats(0, 1, exclude_max=True),
)
def test_every_figure_is_a_whole_number_and_none_is_negative(**figures):
    found = budget(**figures)
    for size in (found.cache_bytes, *(item.size_bytes for item in found.items)):
        assert type(size) is int
        assert size >= 0
    assert found.cache_bytes <= max(0, figures["free_bytes"] - figures["activation_bytes"])


def test_slots_are_flat_and_end_with_the_pad_block(make_config):
    config = make_config()
    cache = HpuCache(config, "meta", 4146)
    assert {tuple(x.data.shape) for layer in cache.layers for x in layer[:2]} == {(530_816, 8, 128)}
    assert (cache.scratch_block, cache.pad_slot) == (4146, 530_688)
    assert cache.size_bytes == cache_cost(config).total_bytes(4146)
    assert cache.size_bytes / GIB == pytest.approx(64.8, abs=0.01)
