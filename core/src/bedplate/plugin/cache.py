"""The paged KV cache and the recurrent state, in whatever layout the device likes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from bedplate.plugin.config import Config

PLAIN_LAYOUT = "plain"
"""Each of `Cache.layers` is a tuple of tensors, which follow the layer's spec.

For each of its `token_shapes` there is one of `[num_blocks + 1, block_size, heads, size]`, and for
each of its `state_shapes` one of `[num_slots + 1, *shape]`.
"""


class Cache(ABC):
    """Blocks 0 to `num_blocks - 1` belong to requests; one more, the scratch block, to nobody.

    Position `p` of a sequence lies at row `p % block_size` of block `table[p // block_size]`.
    A block is handed on without being cleared, so attention must mask what it did not write.
    State slots are numbered and handed on likewise: a sequence with nothing cached starts from
    zeros, whatever its slot holds.
    """

    def __init__(
        self,
        config: Config,
        *,
        layout: str,
        num_blocks: int,
        size_bytes: int,
        layers: Sequence[Any],
    ) -> None:
        self.layout = layout
        """A tag for the layout of `layers`. Only `PLAIN_LAYOUT` has a public meaning."""
        self.num_blocks = num_blocks
        self.block_size = config.settings.block_size
        self.num_slots = config.num_state_slots
        self.paged_layers = [n for n, spec in enumerate(config.model.layers) if spec.token_shapes]
        """The layers that have blocks to read and write."""
        self.size_bytes = size_bytes
        """What was allocated. It must equal what `bedplate_cache_cost` predicted."""
        self.layers = layers
        """An entry for each of the model's layers, which reaches the ops untouched."""

    @property
    def scratch_block(self) -> int:
        """Where padding and dummy steps write. Its contents mean nothing."""
        return self.num_blocks

    @property
    def scratch_slot(self) -> int:
        """The same for recurrent state. Several sequences of one step may share it."""
        return self.num_slots

    @abstractmethod
    def read_block(self, layer: int, block: int) -> tuple[Tensor, Tensor]:
        """Return host copies of the keys and values, each `[block_size, heads, size]`."""

    @abstractmethod
    def write_block(self, layer: int, block: int, keys: Tensor, values: Tensor) -> None:
        """Store host tensors shaped as `read_block` returns them, touching no other block."""

    def copy_blocks(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Copy each `(source, target)` in every layer. No block may be both."""
        for source, target in pairs:
            for layer in self.paged_layers:
                self.write_block(layer, target, *self.read_block(layer, source))

    def discard_blocks(self, first: int) -> None:
        """Blocks from `first` on hold nothing of use, so their memory may go back to the system.

        They must still work when next written. It is called on an idle engine, and only if a
        `MemoryLimit` has `idle_bytes`.
        """

    def close(self) -> None:
        """Free the memory. Runners have released the cache by now."""
        self.layers = ()
