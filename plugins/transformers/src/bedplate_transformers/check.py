"""Compares a way of running a model with its plain forward pass, on two short texts in chunks."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice

import torch
from torch import Tensor

from bedplate.plugin import Step
from bedplate_transformers.network import Network

LENGTHS = (23, 12)
"""Those of the texts."""

# The tokens that each text brings to a step: a prompt alone, then resumed beside another, decoding.
_CHUNKS = ((9, 0), (7, 5), (1, 1), (1, 1), (5, 5))
_ORDINARY_IDS = 1000  # Placeholders for images and the like have higher ones.


@dataclass(frozen=True, kw_only=True)
class Room:
    """The limits that the check's steps keep to."""

    max_model_len: int
    max_tokens: int = sum(LENGTHS)
    max_sequences: int = len(LENGTHS)
    num_groups: int = 1
    num_blocks: int = len(LENGTHS)
    block_size: int = max(LENGTHS)


def make_texts(network: Network, vocab_size: int, room: Room) -> list[list[int]]:
    """Return the texts that fit. They hold special tokens, which some models treat apart."""
    config, draws = network.module.config.get_text_config(), random.Random(0)
    named = [getattr(config, f"{kind}_token_id", None) for kind in ("pad", "bos", "eos")]
    firsts = [each[0] if isinstance(each, list) and each else each for each in named]
    specials = [each for each in firsts if isinstance(each, int) and 0 <= each < vocab_size]

    texts, blocks_left = [], room.num_blocks // room.num_groups
    for length in LENGTHS[: room.max_sequences]:
        text = [draws.randrange(min(vocab_size, _ORDINARY_IDS)) for _ in range(length)]
        text[3 : 3 + len(specials)] = specials
        if text := text[: min(room.max_model_len, blocks_left * room.block_size)]:
            texts.append(text)
            blocks_left -= -(-len(text) // room.block_size)
    return texts


def run_both(
    run: Callable[[Step], Tensor],
    texts: Sequence[Sequence[int]],
    plain: Sequence[Tensor],
    room: Room,
) -> tuple[Tensor, Tensor]:
    """Return the plain logits of some of the texts' tokens, and those that `run` gives."""
    expected, actual = [], []
    for step in _steps(texts, room):
        sequences = zip(step.sequence_ids, step.cached_lens, step.query_lens, strict=True)
        chunks = [plain[text][start : start + size] for text, start, size in sequences]
        expected.append(torch.cat(chunks)[list(step.rows)].cpu())
        actual.append(run(step).to("cpu", torch.float32, copy=True))
    return torch.cat(expected), torch.cat(actual)


def _steps(texts: Sequence[Sequence[int]], room: Room) -> Iterator[Step]:
    blocks = count()
    tables = [
        [list(islice(blocks, -(-len(text) // room.block_size))) for text in texts]
        for _ in range(room.num_groups)
    ]
    done = [0] * len(texts)
    for wanted in cycle(_CHUNKS):
        if done == [len(text) for text in texts]:
            return
        token_ids: list[int] = []
        sizes: dict[int, int] = {}
        for number, text in enumerate(texts):
            size = min(wanted[number], room.max_tokens - len(token_ids))
            if chunk := text[done[number] : done[number] + size]:
                token_ids += chunk
                sizes[number] = len(chunk)
        if not sizes:
            continue
        own_tables = [[of_group[number] for number in sizes] for of_group in tables]
        yield Step(
            token_ids=token_ids,
            query_lens=list(sizes.values()),
            cached_lens=[done[number] for number in sizes],
            block_tables=own_tables[0],
            group_tables=own_tables[1:],
            rows=[row for row in range(len(token_ids)) if row % 4 != 3],
            state_slots=[0] * len(sizes),
            sequence_ids=list(sizes),
        )
        for number, size in sizes.items():
            done[number] += size
