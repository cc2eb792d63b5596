"""A step, taken apart into its sequences. Prompts and decodes run in separate passes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bedplate.plugin import Step
from bedplate_hpu.defragmenter import BlockPlaces


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """Consecutive new tokens of one sequence."""

    token_ids: Sequence[int]
    cached_len: int
    places: Sequence[int]
    """Where its blocks lie in the cache, up to that of its last token at least."""
    state_slot: int
    adapter_slot: int = -1
    rope_rows: Sequence[int] = ()
    last_visible: Sequence[int] = ()
    """These two are as in `Step`, and may be empty."""
    rows: Sequence[int]
    """Indices into `token_ids`, whose logits are wanted."""
    first_result: int
    """Where the first of those goes among the step's logits."""

    def context_blocks(self, block_size: int) -> int:
        """Return the `PromptBucket.blocks` that it needs. Only a fresh prompt needs none."""
        return max(1, self.cached_len // block_size) if self.cached_len else 0

    def longest_cut(self, most: int) -> int:
        """Return how many tokens, up to `most`, see no token after them. It may be none."""
        length = min(most, len(self.token_ids))
        while (
            length
            and self.last_visible
            and self.last_visible[length - 1] >= self.cached_len + length
        ):
            length -= 1
        return length

    def cut(self, length: int) -> tuple[Chunk, Chunk]:
        count = bisect_left(self.rows, length)
        rest = replace(
            self,
            token_ids=self.token_ids[length:],
            cached_len=self.cached_len + length,
            rope_rows=self.rope_rows[length:],
            last_visible=self.last_visible[length:],
            rows=[row - length for row in self.rows[count:]],
            first_result=self.first_result + count,
        )
        first = replace(
            self,
            token_ids=self.token_ids[:length],
            rope_rows=self.rope_rows[:length],
            last_visible=self.last_visible[:length],
            rows=self.rows[:count],
        )
        return first, rest


def split_step(step: Step, block_size: int, places: BlockPlaces) -> list[Chunk]:
    chunks = []
    start = 0
    sequences = step.query_lens, step.cached_lens, step.block_tables
    slots = step.state_slots or [0] * len(step.query_lens)
    adapters = step.adapter_slots or [-1] * len(step.query_lens)
    for count, cached, table, slot, adapter in zip(*sequences, slots, adapters, strict=True):
        first, last = bisect_left(step.rows, start), bisect_left(step.rows, start + count)
        chunks.append(
            Chunk(
                token_ids=step.token_ids[start : start + count],
                cached_len=cached,
                places=[places[block] for block in table[: -(-(cached + count) // block_size)]],
                state_slot=slot,
                adapter_slot=adapter,
                rope_rows=step.rope_rows[start : start + count],
                last_visible=step.last_visible[start : start + count],
                rows=[row - start for row in step.rows[first:last]],
                first_result=first,
            )
        )
        start += count
    return chunks
