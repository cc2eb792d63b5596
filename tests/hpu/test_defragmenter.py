import random

import torch

from bedplate_hpu.cache import HpuCache
from bedplate_hpu.defragmenter import plan_swaps


def test_the_highest_block_moves_to_the_lowest_gap():
    assert plan_swaps({1, 2, 50}) == [(50, 3)]


def test_a_little_slack_is_left_alone():
    assert plan_swaps({1, 2, 35}) == []
    assert plan_swaps({1, 2, 36}) == [(36, 3)]


def test_at_most_512_move_in_a_step():
    assert plan_swaps(set(range(2000, 3000))) == [(2999 - n, 1 + n) for n in range(512)]


def test_every_block_keeps_its_contents_wherever_it_goes(make_config):
    cache = HpuCache(make_config(layers=2, kv_heads=1, head_size=1, block_size=2), "cpu", 120)
    for layer in range(2):
        for block in range(120):
            contents = torch.full((2, 1, 1), block + 120 * layer)
            cache.write_block(layer, block, contents, -contents)

    draws = random.Random(0)
    for _ in range(30):
        blocks = draws.sample(range(120), draws.randint(1, 70))
        cache.swap(plan_swaps({cache.places[block] for block in blocks}))
        assert max(cache.places[block] for block in blocks) <= len(blocks) + 32

    assert sum(cache.places[block] != block for block in range(120)) > 60
    for layer in range(2):
        for block in range(120):
            keys, values = cache.read_block(layer, block)
            assert (
                keys.flatten().tolist() == (-values).flatten().tolist() == [block + 120 * layer] * 2
            )
