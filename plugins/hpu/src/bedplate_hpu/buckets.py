"""The shapes that passes are padded to. Gaudi compiles each shape once."""

from __future__ import annotations

from bisect import insort
from typing import NamedTuple

from bedplate.plugin import SettingsError
from bedplate_hpu.options import HpuOptions
from bedplate_hpu.ranges import ceil_log2, exponential_range, linear_range, round_missed, round_up

_LONG_CONTEXT = 8192
_MOST_BUCKETS = 100_000


class PromptBucket(NamedTuple):
    query: int
    blocks: int
    """Whole blocks of cached context."""


class DecodeBucket(NamedTuple):
    batch: int
    blocks: int
    """Of all the sequences together."""


Bucket = PromptBucket | DecodeBucket


class Limits(NamedTuple):
    block_size: int
    max_model_len: int
    max_tokens: int
    max_seqs: int
    num_blocks: int
    is_encoder: bool = False
    """Its sequences come whole, and cannot be cut."""

    @property
    def blocks_per_seq(self) -> int:
        return -(-self.max_model_len // self.block_size)


class Buckets:
    def __init__(self, limits: Limits, options: HpuOptions) -> None:
        self._limits = limits
        self._options = options
        self.prompts = self._make_prompts()
        self.decodes = [] if limits.is_encoder else self._make_decodes()

    def __len__(self) -> int:
        return len(self.prompts) + len(self.decodes)

    def __str__(self) -> str:
        return f"{len(self)} buckets ({len(self.prompts)} prompt, {len(self.decodes)} decode)"

    def for_prompt(self, query: int, blocks: int) -> PromptBucket | None:
        """Return the first bucket that holds it all, or else the longest that holds its context."""
        deep_enough = [bucket for bucket in self.prompts if bucket.blocks >= blocks]
        if deep_enough and not self._limits.is_encoder:
            query = min(query, deep_enough[-1].query)
        return next((bucket for bucket in deep_enough if bucket.query >= query), None)

    def for_decode(self, batch: int, blocks: int) -> DecodeBucket | None:
        return next((b for b in self.decodes if b.batch >= batch and b.blocks >= blocks), None)

    def add_prompt(self, query: int, blocks: int) -> PromptBucket:
        bucket = PromptBucket(round_missed(query, 32), round_missed(blocks, 32))
        insort(self.prompts, bucket)
        return bucket

    def add_decode(self, batch: int, blocks: int) -> DecodeBucket:
        blocks = round_missed(blocks, 32)
        if self._options.contiguous:
            blocks = min(blocks, self._limits.num_blocks)
        bucket = DecodeBucket(round_missed(batch, 2), blocks)
        insort(self.decodes, bucket)
        return bucket

    def _make_prompts(self) -> list[PromptBucket]:
        size = self._limits.block_size
        length = round_up(self._limits.max_model_len, size)
        tokens = min(self._limits.max_tokens, length)
        queries = self._axis("prompt_query", size, size, tokens, ceil_log2(tokens))
        if self._limits.is_encoder:
            return [PromptBucket(query, 0) for query in queries]
        is_long = length >= _LONG_CONTEXT and self._options.prompt_context_max is None
        beside = tokens if is_long and self._options.bucketing == "exponential" else size
        deepest = max(1, (length - beside) // size)
        contexts = self._axis("prompt_context", 0, 1, deepest, max(2, ceil_log2(deepest) + 1))
        _check_count(len(queries) * len(contexts))
        return sorted(
            {
                # In a long context, each query length goes as deep as it can.
                PromptBucket(
                    query, (length - query) // size if is_long and blocks == deepest else blocks
                )
                for query in queries
                for blocks in contexts
            }
        )

    def _make_decodes(self) -> list[DecodeBucket]:
        size, _, _, seqs, num_blocks, _ = limits = self._limits
        is_linear, is_contiguous = self._options.bucketing == "linear", self._options.contiguous
        batches = self._axis("decode_batch", 1, 32 if is_linear else 2, seqs, ceil_log2(seqs) + 1)
        most = limits.blocks_per_seq * seqs
        if is_contiguous:
            most = num_blocks
        elif not is_linear:
            # Only a shared prefix lets a batch read more blocks than the cache has.
            most = min(most, 3 * num_blocks)
        step = size if is_linear else seqs
        totals = self._axis("decode_blocks", 1, step, most, ceil_log2(most) + 1)
        _check_count(len(batches) * len(totals))
        if batches[0] > totals[-1]:
            raise SettingsError(
                f"No decode bucket is left: the smallest batch is {batches[0]}, but the most "
                f"blocks are {totals[-1]}. Lower hpu.decode_batch_min, or allow more blocks."
            )
        return sorted(
            {
                DecodeBucket(
                    batch, blocks if is_contiguous else min(blocks, batch * limits.blocks_per_seq)
                )
                for batch in batches
                for blocks in totals
                if batch <= blocks
            }
        )

    def _axis(self, name: str, least: int, step: int, most: int, count: int) -> list[int]:
        def chosen(bound: str, default: int) -> int:
            value: int | None = getattr(self._options, f"{name}_{bound}")
            return default if value is None else value

        most = min(most, chosen("max", most))
        least, step = min(most, chosen("min", least)), chosen("step", step)
        if self._options.bucketing == "linear":
            return linear_range(least, step, most)
        return exponential_range(least, step, most, count)


def _check_count(count: int) -> None:
    if count > _MOST_BUCKETS:
        raise SettingsError(
            f"These settings give about {count:,} buckets, which would take days to compile. "
            "Use hpu.bucketing=exponential, larger steps, or a lower max_model_len."
        )
