"""One pass through the model: as host data, then as device tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from bedplate.plugin.cache import Cache

StepKind = Literal["real", "dummy", "profile"]


@dataclass(frozen=True, kw_only=True)
class SequenceShape:
    """The size of one sequence in a dummy step."""

    query_len: int
    cached_len: int = 0


@dataclass(frozen=True, kw_only=True)
class GroupShape:
    """A summary of the steps that all the replicas are running at this moment."""

    most_tokens: int
    is_decode: bool
    """Whether every replica's step is a decode."""


@dataclass(frozen=True, kw_only=True)
class RowSampling:
    """How to choose a token from one row of logits.

    A token weighs `exp((logit - highest) / temperature)`. `top_k`, `min_p` and `top_p` then drop
    tokens in that order, keeping the lowest ids among equals. With the rest laid end to end in
    order of id, the token is the one in which `draw` times their total weight falls.
    """

    temperature: float
    """0 takes the likeliest token, and among equals the lowest id."""
    top_k: int = 0
    """0 keeps all."""
    min_p: float = 0
    top_p: float = 1
    draw: float = 0
    """The host's random number, from [0, 1)."""


@dataclass(frozen=True, kw_only=True)
class Sampled:
    """The result of a step that was sampled on the device."""

    tokens: Sequence[int | None]
    """For each of `Step.rows`, its token, or None to leave that row to the host."""
    logits: Tensor
    """The logits of the rows that have None, in order."""


@dataclass(frozen=True, kw_only=True)
class ImageRows:
    """Neighbouring tokens of a step that take their rows from the encoder cache."""

    key: bytes
    rows: range
    """Which of that entry's rows."""
    first_token: int
    """An index into `Step.token_ids`."""
    corner: int
    """The entry's first position in RoPE, on each axis."""
    width: int
    """How many of the entry's rows make one line of the image."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """The new tokens of several sequences, end to end. Plain host data: read it, never change it.

    Prompts, prompt chunks and single decoded tokens may be mixed in any order.
    """

    token_ids: Sequence[int]
    """In later pipeline stages, these index the hidden states that the previous stage sent.

    With the feature "images", an id beyond the vocabulary indexes the rows of images.
    """
    query_lens: Sequence[int]
    """Per sequence: its tokens in this step, at least one."""
    cached_lens: Sequence[int]
    """Per sequence: its tokens that earlier steps put in the cache."""
    block_tables: Sequence[Sequence[int]]
    """Per sequence: blocks for its cached and new tokens. Any beyond those go unread."""
    rows: Sequence[int]
    """Rising indices into `token_ids`, whose logits are wanted. There may be none."""
    state_slots: Sequence[int] = ()
    """Per sequence: its recurrent-state slot. Running a step twice advances the state twice."""
    kind: StepKind = "real"
    """A "dummy" step warms up and a "profile" step measures; both write only to scratch."""
    group: GroupShape | None = None
    """Set under `Manifest.replicas_in_step`, where an idle replica gets a dummy step.

    None means that every rank that must keep in step has a step of exactly this shape.
    """
    sequence_ids: Sequence[int] = ()
    """With the feature "sequence-ids", per sequence of a real step: its id, or -1 for padding.

    A preempted sequence ends, and returns under a new id. Its first step may have cached tokens.
    A runner that declares the feature passes these and `ended_ids` on, as `padded` does.
    """
    ended_ids: Sequence[int] = ()
    """The sequences that have ended since the previous real step.

    A new cache also ends them all, so ignore an id that you no longer hold.
    """
    sampling: Sequence[RowSampling | None] = ()
    """Per row, in a step for `Runner.sample`. None marks a row whose logits the host needs."""
    group_tables: Sequence[Sequence[Sequence[int]]] = ()
    """The `block_tables` of each of `Config.cache_groups` after the first, in a real step.

    In any other step, which writes only to scratch, all groups have the first one's.
    """
    state_copies: Sequence[tuple[int, int]] = ()
    """For the worker, which passes them to `Cache.copy_states` before any runner has the step."""
    adapter_slots: Sequence[int] = ()
    """Per sequence: its adapter's slot, or -1 for the base model. Empty if none has an adapter."""
    images: Sequence[ImageRows] = ()
    """For the worker, which puts their rows on the device before any runner has the step."""
    rope_rows: Sequence[int] = ()
    """With "images", per token: its row of the rotary table. Empty if that is its position."""
    last_visible: Sequence[int] = ()
    """With "image-attention", per token: the last position that it sees. Empty if that is its own.

    It is always a position of this step. A window still counts back from the token's own.
    """

    @classmethod
    def made_up(
        cls, shapes: Sequence[SequenceShape], cache: Cache, kind: StepKind = "dummy"
    ) -> Step:
        """Return a dummy step that writes to scratch, and asks for each last token's logits."""
        query_lens = [shape.query_len for shape in shapes]
        blocks = (-(-(shape.cached_len + shape.query_len) // cache.block_size) for shape in shapes)
        return cls(
            token_ids=[0] * sum(query_lens),
            query_lens=query_lens,
            cached_lens=[shape.cached_len for shape in shapes],
            block_tables=[[cache.scratch_block] * count for count in blocks],
            rows=[end - 1 for end in accumulate(query_lens)],
            state_slots=[cache.scratch_slot] * len(shapes),
            kind=kind,
        )

    def padded(self, cache: Cache, num_seqs: int, table_width: int) -> Step:
        """Return this step padded to a fixed shape, with extra sequences that decode in scratch.

        The padded step asks for every row, so pick this step's own `rows` from its logits.
        """
        added, filler = num_seqs - len(self.query_lens), [cache.scratch_block] * table_width

        def widened(tables: Sequence[Sequence[int]]) -> list[list[int]]:
            return [[*table, *filler][:table_width] for table in [*tables, *[()] * added]]

        return Step(
            token_ids=[*self.token_ids, *[0] * added],
            query_lens=[*self.query_lens, *[1] * added],
            cached_lens=[*self.cached_lens, *[0] * added],
            block_tables=widened(self.block_tables),
            group_tables=[widened(tables) for tables in self.group_tables],
            rows=range(len(self.token_ids) + added),
            state_slots=[*self.state_slots, *[cache.scratch_slot] * added],
            kind=self.kind,
            group=self.group,
            sequence_ids=[*self.sequence_ids, *[-1] * added] if self.sequence_ids else (),
            ended_ids=self.ended_ids,
            adapter_slots=[*self.adapter_slots, *[-1] * added] if self.adapter_slots else (),
            rope_rows=[*self.rope_rows, *[0] * added] if self.rope_rows else (),
            last_visible=[*self.last_visible, *[0] * added] if self.last_visible else (),
        )

    @property
    def is_decode(self) -> bool:
        """Whether every sequence brings exactly one token."""
        return len(self.token_ids) == len(self.query_lens)

    def positions(self) -> list[int]:
        """Return each token's position in its sequence."""
        return [
            position
            for cached, count in zip(self.cached_lens, self.query_lens, strict=True)
            for position in range(cached, cached + count)
        ]

    def token_adapters(self) -> list[int]:
        """Return the slot of each token's adapter, or -1."""
        if not self.adapter_slots:
            return [-1] * len(self.token_ids)
        sequences = zip(self.adapter_slots, self.query_lens, strict=True)
        return [slot for slot, count in sequences for _ in range(count)]

    def slots(self, block_size: int) -> list[int]:
        """Return where each token is cached, as `block * block_size + row`."""
        sequences = zip(self.cached_lens, self.query_lens, self.block_tables, strict=True)
        return [
            table[position // block_size] * block_size + position % block_size
            for cached, count, table in sequences
            for position in range(cached, cached + count)
        ]

    def runs(self, upload: Callable[[Sequence[int]], Tensor]) -> tuple[SequenceRun, ...]:
        """Return `Batch.runs`, for a batch that has this step's tokens and no others.

        `upload` makes an int64 tensor on the device.
        """
        runs = []
        sequences = zip(self.query_lens, self.state_slots, strict=True)
        for length, members in groupby(sequences, key=lambda sequence: sequence[0]):
            lens, slots = map(upload, zip(*members, strict=True))
            runs.append(SequenceRun(length, lens, slots))
        return tuple(runs)


class SequenceRun(NamedTuple):
    """Neighbouring sequences of a batch that have equally many rows."""

    length: int
    """The number of rows of each sequence."""
    query_lens: Tensor
    """int64, `[sequences]`: how many of those rows are real tokens. The rest are padding."""
    state_slots: Tensor
    """int64, `[sequences]`."""


@dataclass(frozen=True, kw_only=True)
class Batch:
    """A step on the device, as `Ops.prepare` makes it. Models hand its parts back to `Ops`."""

    token_ids: Tensor
    """Integers, `[tokens]`."""
    positions: Tensor
    """Integers, `[tokens]`."""
    rows: Tensor
    """Integers, `[rows]`."""
    attention: Any
    """Whatever the device's attention needs. Keep its tensors in tuples, for `tensors` to find."""
    runs: tuple[SequenceRun, ...] = ()
    """All the rows, in order. The reference's recurrent and encoder ops need nothing else."""
    adapters: tuple[Tensor, ...] = ()
    """What `Ops.prepare_adapters` returned."""
    rope_rows: Tensor | None = None
    """Integers, `[tokens]`: what `rotary` takes in place of `positions`. It is needed if
    `Config.has_rope_rows`, and holds `Step.rope_rows` or else the positions."""

    def tensors(self) -> list[Tensor]:
        """Return every tensor in a fixed order: what to refill before replaying a graph."""
        parts = self.token_ids, self.positions, self.rows, self.attention, self.runs, self.adapters
        return [*_tensors_in((*parts, self.rope_rows))]


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, tuple):
        for part in value:
            yield from _tensors_in(part)
    elif hasattr(value, "copy_"):
        yield value
