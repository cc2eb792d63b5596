"""The shapes of decode step that have a graph."""

from __future__ import annotations

from typing import NamedTuple

from bedplate.plugin import Cache, Config, SequenceShape, Step

# Beyond this, launching kernels is a small part of a step.
MOST_SEQS = 32


class Bucket(NamedTuple):
    num_seqs: int
    blocks_per_seq: int

    def shapes(self, config: Config) -> list[SequenceShape]:
        length = min(self.blocks_per_seq * config.settings.block_size, config.max_model_len)
        return [SequenceShape(query_len=1, cached_len=length - 1)] * self.num_seqs

    def holds(self, step: Step, cache: Cache) -> bool:
        longest = self.blocks_per_seq * cache.block_size
        return len(step.token_ids) <= self.num_seqs and max(step.cached_lens) < longest


def list_buckets(config: Config) -> list[Bucket]:
    """Return them smallest first."""
    settings = config.settings
    if settings.enforce_eager or config.model.task == "embed":
        return []
    seqs = _doubling(min(MOST_SEQS, settings.max_num_seqs, settings.max_num_batched_tokens))
    return [Bucket(n, blocks) for n in seqs for blocks in _doubling(config.max_blocks_per_seq)]


def _doubling(most: int) -> list[int]:
    return [min(1 << power, most) for power in range((most - 1).bit_length() + 1)]
