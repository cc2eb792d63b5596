"""Real steps of many shapes, up to every limit, to find one that warm-up missed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, cycle, product
from random import Random

from bedplate.plugin import Config, SequenceShape, Step
from bedplate_testing.kit.script import new_sequence_ids, random_tokens


def sweep_steps(config: Config, num_blocks: int) -> Iterator[Step]:
    """Their earlier tokens were never cached, so their logits mean nothing."""
    random = Random(0)
    for shapes, wants in zip(_shapes(config), cycle(["last", "none", "last", "most", "last"])):
        if (
            tables := _tables(config, shapes, random.sample(range(num_blocks), num_blocks))
        ) is None:
            continue
        query_lens = [shape.query_len for shape in shapes]
        num_tokens = sum(query_lens)
        rows = [end - 1 for end in accumulate(query_lens)]
        if num_tokens > len(shapes) and wants != "last":
            rows = list(range(num_tokens))[-config.max_rows :] if wants == "most" else []
        yield Step(
            token_ids=random_tokens(random, config, num_tokens),
            query_lens=query_lens,
            cached_lens=[shape.cached_len for shape in shapes],
            block_tables=tables,
            rows=rows,
            sequence_ids=new_sequence_ids(len(shapes)),
        )


def _shapes(config: Config) -> Iterator[list[SequenceShape]]:
    context, span = config.max_model_len, config.max_model_len // 3
    most_tokens = min(config.settings.max_num_batched_tokens, context)
    most_seqs = config.settings.max_num_seqs

    def decodes(count: int, cached_len: int) -> list[SequenceShape]:
        return [SequenceShape(query_len=1, cached_len=cached_len)] * count

    for count, cached in product(range(1, most_seqs + 1), (0, span - 1, span, context - 1)):
        yield decodes(count, cached)
        if count > 1 and cached >= span:
            yield decodes(1, cached) + decodes(count - 1, 3)
    for query in sorted({min(n, most_tokens) for n in (2, span - 1, span, span + 1, context)}):
        for cached in sorted({min(n, context - query) for n in (0, 1, span, span + 1, context)}):
            yield [SequenceShape(query_len=query, cached_len=cached)]
    for count in range(2, most_seqs + 1):
        yield [SequenceShape(query_len=most_tokens // count)] * count
        chunk = SequenceShape(query_len=most_tokens - count + 1)
        yield [*decodes(count - 1, span), chunk]


def _tables(
    config: Config, shapes: Sequence[SequenceShape], free: list[int]
) -> list[list[int]] | None:
    """Return None if the cache cannot hold the step. Prefix caching shares full blocks."""
    size = config.settings.block_size
    tables: list[list[int]] = []
    for shape in shapes:
        table = []
        if tables and config.settings.enable_prefix_caching:
            table = tables[0][: min(shape.cached_len, shapes[0].cached_len) // size]
        missing = -(-(shape.cached_len + shape.query_len) // size) - len(table)
        if missing > len(free):
            return None
        tables.append(table + [free.pop() for _ in range(missing)])
    return tables
