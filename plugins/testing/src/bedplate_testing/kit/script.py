"""Seeded series of real steps, such as a scheduler makes."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from bedplate.plugin import Config, Step

Round = Mapping[str, int]
"""How many more tokens each sequence brings, by its name."""
# Far from those of the engine's own scheduler.
_SEQUENCE_IDS = itertools.count(1 << 30)


class Origin(NamedTuple):
    sequence: str
    position: int


class Scene(NamedTuple):
    step: Step
    origins: Sequence[Origin]
    """One for each of the step's tokens."""

    @property
    def row_origins(self) -> list[Origin]:
        return [self.origins[row] for row in self.step.rows]


@dataclass(frozen=True)
class Script:
    tokens: Mapping[str, Sequence[int]]
    tables: Mapping[str, Sequence[int]]
    scenes: Sequence[Scene]


def describe(step: Step) -> str:
    return f"a step with query_lens={list(step.query_lens)}, cached_lens={list(step.cached_lens)}"


def random_tokens(random: Random, config: Config, count: int) -> list[int]:
    """Token 0 is left to padding, so that the two cannot be confused."""
    return [random.randrange(1, config.model.vocab_size) for _ in range(count)]


def varied_rounds(config: Config) -> list[Round]:
    """Every kind of step: fresh, chunked, mixed and decoding, and each shape more than once.

    `b` decodes across the end of a block, and `a` ends a full context.
    """
    span = config.max_model_len // 3
    rounds: list[Round] = [
        {"a": span + 5},
        {"c": 7, "d": 1},
        {"b": span - 3, "c": 1},
        {"d": 1, "a": 11, "c": 1},
        *[dict.fromkeys(order, 1) for order in ("abcd", "dcab", "dba", "bad", "abd", "cb", "bc")],
        {"a": 1},
        {"c": 1},
        {"b": 5},
        {"c": 5},
    ]
    rest = config.max_model_len - sum(each.get("a", 0) for each in rounds)
    return [*rounds, {"a": rest - 2}, {"a": 1}, {"a": 1}]


def brief_rounds(config: Config) -> list[Round]:
    """The same kinds of step in few shapes, for an engine that compiles each at first use."""
    span = config.max_model_len // 3
    return [{"a": span + 5}, {"b": 19, "a": 11}, {"a": 1, "b": 1}, {"b": 1, "a": 1}]


def new_sequence_ids(count: int) -> list[int]:
    return list(itertools.islice(_SEQUENCE_IDS, count))


def write_script(
    config: Config,
    blocks: Sequence[int],
    rounds: Sequence[Round],
    *,
    seed: int = 0,
    every_row: bool = False,
) -> Script:
    """Scatter the sequences over `blocks`. A round beyond the limits takes several steps."""
    lengths: Counter[str] = Counter()
    for each in rounds:
        lengths.update(each)
    random, size = Random(seed), config.settings.block_size
    free = random.sample(blocks, len(blocks))
    tokens = {name: random_tokens(random, config, lengths[name]) for name in sorted(lengths)}
    tables = {name: [free.pop() for _ in range(0, lengths[name], size)] for name in tokens}
    slots = {name: index % (config.num_state_slots or 1) for index, name in enumerate(tokens)}
    ids = dict(zip(tokens, new_sequence_ids(len(tokens)), strict=True))

    most_tokens = config.max_rows if every_row else config.settings.max_num_batched_tokens
    parts = [part for each in rounds for part in _cut(each, most_tokens, config)]
    done: Counter[str] = Counter()
    scenes = []
    for number, part in enumerate(parts):
        origins = [Origin(name, done[name] + i) for name in part for i in range(part[name])]
        last_rows = [origins.index(Origin(name, done[name] + part[name] - 1)) for name in part]
        # The first step wants no logits, and every other one also wants some from mid-prompt.
        rows = [*last_rows, *range(0, len(origins) * (number % 2), 3)] if number else []
        rows = sorted(list(dict.fromkeys(rows))[: config.max_rows])
        step = Step(
            token_ids=[tokens[name][position] for name, position in origins],
            query_lens=list(part.values()),
            cached_lens=[done[name] for name in part],
            block_tables=[tables[name][: -(-(done[name] + part[name]) // size)] for name in part],
            rows=list(range(len(origins))) if every_row else rows,
            state_slots=[slots[name] for name in part],
            sequence_ids=[ids[name] for name in part],
        )
        scenes.append(Scene(step, origins))
        done.update(part)
    return Script(tokens, tables, scenes)


def _cut(whole: Round, most_tokens: int, config: Config) -> Iterator[Round]:
    part: dict[str, int] = {}
    for name, count in whole.items():
        while count:
            part[name] = min(count, most_tokens - sum(part.values()))
            count -= part[name]
            if sum(part.values()) == most_tokens or len(part) == config.settings.max_num_seqs:
                yield part
                part = {}
    if part:
        yield part
