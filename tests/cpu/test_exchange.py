"""Collectives in shared memory. Each rank here is a thread, with an executor of its own."""

from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import numpy as np
import pytest
import torch

from bedplate_cpu import _native
from bedplate_cpu.pages import map_pages
from support.cpu_ops import randn


def make_exchanges(ranks, timeout_s=60):
    storage = map_pages(ranks * _native.EXCHANGE_RANK_BYTES, "a test")
    return [_native.Exchange(storage, rank, ranks, timeout_s) for rank in range(ranks)]


def gather(level, exchange, ranks, x, threads=2):
    """Return the sum, and then the ranks' sums side by side."""
    rows, width = x.shape
    summed, joined = (np.zeros((rows, size), np.float32) for size in (width, ranks * width))
    program = _native.Program()
    program.gather((1, 0, width), (0, 0, width), exchange, sums=True)
    program.gather((2, 0, ranks * width), (0, 0, width), exchange, sums=False)
    program.run(_native.Executor(level, threads), [x.numpy(), summed, joined], [], None)
    return torch.from_numpy(summed), torch.from_numpy(joined)


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_rank_gets_the_sum_in_the_ranks_order(level, ranks):
    exchanges = make_exchanges(ranks)
    with ThreadPoolExecutor(ranks) as pool:
        for shape in (1, 1), (0, 5), (3, 37), (700, 1001), (1, 300_000):  # past a buffer's size
            parts = [randn(*shape, seed=rank) for rank in range(ranks)]
            results = [
                pool.submit(gather, level, exchanges[rank], ranks, parts[rank], threads=rank + 1)
                for rank in range(ranks)
            ]
            for summed, joined in (each.result() for each in results):
                assert torch.equal(summed, reduce(torch.add, parts))
                assert torch.equal(joined, torch.cat(parts, dim=1))
    assert not any(each.is_broken for each in exchanges)


@pytest.mark.parametrize("has_left", [True, False])
def test_a_rank_stops_waiting_for_one_that_left_or_is_too_late(level, has_left):
    exchanges = make_exchanges(2, timeout_s=3600 if has_left else 0.1)
    if has_left:
        exchanges.pop()
    gather(level, exchanges[0], 2, randn(2, 9))
    assert exchanges[0].is_broken
