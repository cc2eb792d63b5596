"""The paged KV cache and the recurrent state, in a layout that the device chooses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from bedplate.plugin.config import Config

PLAIN_LAYOUT = "plain"
"""The reference's cache layout, in which each of `Cache.layers` is a tuple of tensors.

The tuple has a `[num_blocks + 1, block_size, heads, size]` tensor for each of the layer's
`token_shapes`, then a `[num_slots + 1, *shape]` tensor for each of its `state_shapes`.
A layer with a `kv_source` has that layer's tuple.
"""


class Cache(ABC):
    """A worker's paged KV cache and recurrent state.

    Blocks 0 to `num_blocks - 1` belong to requests. One more, the scratch block, takes padding.
    Position `p` of a sequence lies at row `p % block_size` of block `table[p // block_size]`.
    A block is reused without being cleared, so attention must mask what it did not write.
    State slots are numbered and reused likewise: a sequence with nothing cached starts from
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
        self.state_layers = [n for n, spec in enumerate(config.model.layers) if spec.state_shapes]
        """The layers that have recurrent state."""
        self.size_bytes = size_bytes
        """The bytes allocated, which must equal what `bedplate_cache_cost` predicted."""
        self.layers = layers
        """An entry for each of the model's layers, which reaches the ops untouched."""

    @property
    def scratch_block(self) -> int:
        """The block that padding and dummy steps write to. Its contents mean nothing."""
        return self.num_blocks

    @property
    def scratch_slot(self) -> int:
        """The state slot that padding and dummy steps write to. Sequences may share it."""
        return self.num_slots

    @abstractmethod
    def read_block(self, layer: int, block: int) -> tuple[Tensor, Tensor]:
        """Return host copies of the keys and values, each `[block_size, heads, size]`."""

    @abstractmethod
    def write_block(self, layer: int, block: int, keys: Tensor, values: Tensor) -> None:
        """Store host tensors shaped as `read_block` returns them, touching no other block."""

    def copy_blocks(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Copy each `(source, target)` in every layer. No block may be both.

        A cache with several groups must override this, since their layers share a block's memory.
        """
        for source, target in pairs:
            for layer in self.paged_layers:
                self.write_block(layer, target, *self.read_block(layer, source))

    def copy_states(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Copy each `(source, target)` slot in turn, for the feature "state-snapshots".

        By default, the layers that have state are taken to be in the plain layout.
        """
        for source, target in pairs:
            for layer in self.state_layers:
                for slots in self.layers[layer]:
                    slots[target].copy_(slots[source])

    def discard_blocks(self, first: int) -> None:
        """Optionally return the memory of the blocks from `first` on, which are unused.

        They must still work when next written. Called only while the engine is idle, and only if
        a `MemoryLimit` has `idle_bytes`.
        """

    def close(self) -> None:
        """Free the memory. Runners have released the cache by now."""
        self.layers = ()
