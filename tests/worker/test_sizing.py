"""From a budget to a cache."""

import pytest

from bedplate.plugin import CacheCost, MemoryLimit, OutOfMemoryError, PluginError
from worker.fakes import BLOCK_BYTES, Card, plugin


def limiting(name, num_blocks):
    limit = MemoryLimit(cache_bytes=(num_blocks + 1) * BLOCK_BYTES, reason=f"{name}'s quota")
    return plugin(name, limit_memory=lambda: limit)


@pytest.mark.parametrize(("spare_bytes", "num_blocks"), [(-1, 31), (0, 32), (BLOCK_BYTES - 1, 32)])
def test_the_budget_is_divided_exactly(start, spare_bytes, num_blocks):
    card = Card(num_blocks=32)
    card.cache_bytes += spare_bytes
    plan = start(card.plugin())
    assert (plan.num_blocks, plan.cache_bytes) == (num_blocks, (num_blocks + 1) * BLOCK_BYTES)
    assert (plan.max_model_len, plan.adjustments) == (256, ())


def test_the_least_limit_wins_and_none_raises_the_budget(start):
    plan = start(Card().plugin(), limiting("a", 24), limiting("b", 20), limiting("c", 28))
    assert plan.num_blocks == 20
    assert [limit.by for limit in plan.limits] == ["a", "b", "c"]
    assert start(Card().plugin(), limiting("a", 99)).num_blocks == 32


def test_kv_cache_memory_bytes_is_a_limit_that_must_fit(start):
    assert start(Card().plugin(), kv_cache_memory_bytes="168KiB").num_blocks == 20
    assert (
        start(Card().plugin(), limiting("a", 18), kv_cache_memory_bytes="168KiB").num_blocks == 18
    )
    with pytest.raises(OutOfMemoryError, match=r"asks for 1\.0 MiB.*'fake' has 264\.0 KiB"):
        start(Card().plugin(), kv_cache_memory_bytes="1MiB")


def test_no_room_for_a_block_is_explained_by_the_budget_or_the_limit(start):
    with pytest.raises(OutOfMemoryError, match=r"needs 16\.0 KiB.*has 8\.0 KiB.*; weights \d"):
        start(Card(num_blocks=0).plugin())
    with pytest.raises(OutOfMemoryError, match=r"a limits the cache to 8\.0 KiB \(a's quota\)"):
        start(Card().plugin(), limiting("a", 0))


def test_a_small_cache_cuts_a_default_context_and_says_so(start, warnings):
    plan = start(Card(num_blocks=8).plugin())
    (cut,) = plan.adjustments
    assert (plan.max_model_len, cut.by, cut.previous, cut.value) == (128, "core", 256, 128)
    assert "cut to 128 tokens" in warnings[0]


def test_a_context_that_was_asked_for_is_never_cut(start):
    with pytest.raises(OutOfMemoryError, match=r"129 tokens.*Set max_model_len to 128 or less"):
        start(Card(num_blocks=8).plugin(), max_model_len=129)
    assert start(Card(num_blocks=8).plugin(), max_model_len=128).max_model_len == 128


def test_a_cache_that_differs_from_its_cost_is_refused(start):
    forgets_scratch = CacheCost(fixed_bytes=0, bytes_per_block=BLOCK_BYTES)
    with pytest.raises(PluginError, match=r"'fake' allocated a cache of 278,528.*270,336"):
        start(Card().plugin(cache_cost=lambda: forgets_scratch))


@pytest.mark.parametrize(
    ("settings", "tokens", "sequences", "rows"),
    [
        ({"max_num_seqs": 4, "max_num_batched_tokens": 100}, 100, 4, 64),
        ({"max_num_seqs": 80, "max_num_batched_tokens": 400}, 400, 80, 80),
        ({"max_num_seqs": 2, "max_model_len": 20}, 40, 2, 40),
        ({"max_num_seqs": 1, "enable_chunked_prefill": False}, 256, 1, 256),
    ],
)
def test_the_profile_step_is_the_largest_allowed(start, settings, tokens, sequences, rows):
    def measure(run_step):
        run_step()
        return (yield)

    card = Card()
    plan = start(card.plugin(), plugin("meter", determine_memory=measure), **settings)
    (step,) = card.steps
    assert (len(step.token_ids), len(step.query_lens), len(step.rows)) == (tokens, sequences, rows)
    assert list(step.rows) == sorted(set(step.rows))
    assert max(step.positions()) + 1 == plan.max_model_len
    assert step.kind == "profile"
    assert {block for table in step.block_tables for block in table} == {0}
