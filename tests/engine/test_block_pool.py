from bedplate.engine.block_pool import BlockPool


def test_a_huge_pool_reuses_a_block_before_it_touches_a_new_one():
    pool = BlockPool(10**15)
    first, second = pool.allocate(), pool.allocate()
    pool.release([first])
    assert [pool.allocate(), pool.allocate()] == [first, second + 1]
    assert pool.num_free == 10**15 - 3


def test_published_blocks_go_last_and_least_recently_used_first():
    pool = BlockPool(4)
    head, tail, other = (pool.allocate() for _ in range(3))
    for block, name in ((head, b"head"), (tail, b"tail"), (other, b"other")):
        pool.publish(block, name)
    pool.release([other])
    pool.release([head, tail])
    pool.share(pool.find([b"other"]))
    pool.release([other])

    assert [pool.allocate(), pool.allocate()] == [3, tail]
    assert pool.find([b"head", b"tail", b"other"]) == [head]
    assert [pool.allocate(), pool.allocate()] == [head, other]
    assert pool.find([b"head"]) == []


def test_a_shared_block_is_free_only_when_its_last_holder_lets_go():
    pool = BlockPool(1)
    block = pool.allocate()
    pool.publish(block, b"a")
    pool.share([block])
    pool.release([block])
    assert pool.num_free == 0
    pool.release([block])
    assert (pool.num_free, pool.find([b"a"])) == (1, [block])


def test_a_duplicate_leaves_the_first_block_on_offer():
    pool = BlockPool(2)
    first, second = pool.allocate(), pool.allocate()
    pool.publish(first, b"a")
    pool.publish(second, b"a")
    pool.release([first, second])
    assert pool.allocate() == second
    assert pool.find([b"a"]) == [first]


def fill(pool, count):
    """Run this many sequences of one block at once, and return their hashes, oldest first."""
    blocks = [pool.allocate() for _ in range(count)]
    names = [b"%d" % block for block in blocks]
    for block, name in zip(blocks, names, strict=True):
        pool.publish(block, name)
        pool.release([block])
    return names


def test_past_its_bound_the_oldest_idle_block_is_reused_before_a_new_one():
    pool = BlockPool(100, max_idle=2)
    names = fill(pool, 4)
    assert [pool.allocate(), pool.allocate()] == [0, 4]
    assert [pool.find([name]) for name in names] == [[], [1], [2], [3]]


def test_after_a_burst_the_newest_prefixes_move_to_the_lowest_blocks():
    pool = BlockPool(100, max_idle=2)
    names = fill(pool, 50)
    assert pool.shrink() == ([(47, 0), (48, 1), (49, 2)], 3)
    assert [pool.find([name]) for name in names[-4:]] == [[], [0], [1], [2]]
    assert pool.shrink() is None
    assert pool.allocate() == 3


def test_without_a_bound_a_burst_loses_nothing():
    pool = BlockPool(100)
    names = fill(pool, 50)
    assert pool.shrink() is None
    assert pool.find(names) == list(range(50))
