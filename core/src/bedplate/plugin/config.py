"""The `Config` that hooks receive: the model, the settings and the worker's placement."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from bedplate.plugin.groups import CacheGroup, group_layers
from bedplate.plugin.settings import DTYPE_BYTES, DType, Options, Settings
from bedplate.plugin.spec import ImageSpec, ModelSpec

OptionsT = TypeVar("OptionsT", bound=Options)

# Scoring wants a row of logits for each prompt token. This many rows a step keep it quick
# without reserving a vocabulary's worth of memory for every token.
_SCORING_ROWS = 64
# A window's blocks must also hold a step's new tokens. Fewer than these would slow a prompt down.
_FEWEST_NEW_TOKENS = 512
MOST_UNCUT_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class Adjustment:
    """A setting that must change, and why. `bedplate plan` shows each one."""

    setting: str
    value: Any
    reason: str
    by: str = ""
    """The plugin's name. The core fills it in."""
    previous: Any = None
    """The value before. The core fills it in."""


@dataclass(frozen=True, kw_only=True)
class Placement:
    """A worker's position among the ranks. The three parallel sizes are in `Settings`.

    `rank` counts through the tensor ranks first, then the pipeline stages, then the replicas.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    """The index among this machine's workers: the card or NUMA node to take."""
    local_world_size: int = 1
    tensor_rank: int = 0
    """Which shard of each layer the worker holds."""
    pipeline_rank: int = 0
    """Which pipeline stage the worker holds."""
    data_rank: int = 0
    """Which replica the worker belongs to."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """The model's spec and the engine's settings. Final once `bedplate_adjust_config` is done."""

    model: ModelSpec
    """In a worker, this describes only that rank's layers, heads, MLP width and vocabulary."""
    settings: Settings
    given: frozenset[str] = frozenset()
    """The settings that the user chose; the others began as defaults."""
    adjustments: tuple[Adjustment, ...] = ()
    plugin_options: Mapping[str, Options] = field(default_factory=dict)
    """Plugins' options, by plugin name. Use `options` to get them typed."""
    placement: Placement = field(default_factory=Placement)
    """In a worker, that worker's position among the ranks."""
    folder: Path | None = None
    """For a runtime that reads the files itself. None unless they are unquantised safetensors."""
    scheme: str | None = None
    """The kernels that a quantised checkpoint was published for, such as `fp8` or `w8a8`."""
    features: frozenset[str] = frozenset()
    """The `FEATURES` in use. Empty until `bedplate_adjust_config` is done."""

    def options(self, kind: type[OptionsT]) -> OptionsT:
        """Return the user's options of the class that a plugin's `Manifest` names."""
        given = (found for found in self.plugin_options.values() if type(found) is kind)
        return next(given, None) or kind()

    def is_default(self, setting: str) -> bool:
        """Whether neither the user nor any plugin has chosen this setting."""
        return setting not in self.given and all(a.setting != setting for a in self.adjustments)

    @property
    def dtype(self) -> DType:
        """The type of the weights, with "auto" resolved."""
        return self.model.dtype if self.settings.dtype == "auto" else self.settings.dtype

    @property
    def kv_cache_dtype(self) -> str:
        """The type of the cache, with "auto" resolved."""
        chosen = self.settings.kv_cache_dtype
        return self.dtype if chosen == "auto" else chosen

    @property
    def max_model_len(self) -> int:
        """The most tokens that any sequence in a step can have."""
        return self.settings.max_model_len or self.model.max_positions

    @property
    def max_blocks_per_seq(self) -> int:
        """The most blocks that any block table can have."""
        return -(-self.max_model_len // self.settings.block_size)

    @property
    def layer_range(self) -> range:
        """The whole model's layers that this rank's stage runs.

        Where they do not divide evenly, the last stage gets fewer, since it also has the head.
        """
        count, stages = len(self.model.whole.layers), self.settings.pipeline_parallel_size
        stage = self.placement.pipeline_rank
        return range(-(-count * stage // stages), -(-count * (stage + 1) // stages))

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """The whole model's groups. Without the feature "cache-groups", one has every layer."""
        frees_blocks = "cache-groups" in self.features
        return group_layers(self.model.whole.layers, self.max_model_len if frees_blocks else None)

    def max_window_blocks(self, window: int | None) -> int:
        """Return the most blocks that a sequence holds in a group with this window."""
        new_tokens = self.settings.max_num_batched_tokens
        if window is None or not self.settings.enable_chunked_prefill:
            return self.max_blocks_per_seq
        new_tokens = min(new_tokens, max(window, _FEWEST_NEW_TOKENS))
        return -(-(window - 1 + new_tokens) // self.settings.block_size) + 1

    def blocks_held(self, num_tokens: int) -> int:
        """Return the most blocks that a sequence of this length holds, over all groups."""
        count = -(-num_tokens // self.settings.block_size)
        return sum(min(count, self.max_window_blocks(each.window)) for each in self.cache_groups)

    def tokens_held(self, num_blocks: int) -> int:
        """Return the longest sequence, up to `max_model_len`, that this many blocks hold."""
        return bisect_right(range(1, self.max_model_len + 1), num_blocks, key=self.blocks_held)

    @property
    def num_state_slots(self) -> int:
        """The recurrent-state slots, if the model has state: for sequences, then for snapshots."""
        snapshots = self.settings.max_state_snapshots if "state-snapshots" in self.features else 0
        return self.settings.max_num_seqs + snapshots if self.model.state_size else 0

    @property
    def state_bytes(self) -> int:
        """The size of all recurrent state, without padding, the scratch slot included."""
        slot_bytes = self.model.state_size * DTYPE_BYTES[self.settings.mamba_cache_dtype]
        return (self.num_state_slots + 1) * slot_bytes

    @property
    def images(self) -> ImageSpec | None:
        """The model's `images`, if this engine takes any."""
        return self.model.images if "images" in self.features else None

    @property
    def has_rope_rows(self) -> bool:
        """Whether positions have three axes, so that a `Batch` needs `rope_rows`."""
        return bool(self.images and self.images.rope_sections)

    @property
    def max_rows(self) -> int:
        """The most rows of logits that any step can ask for."""
        tokens = self.settings.max_num_batched_tokens
        wants_all = self.model.feeds_stage or self.model.task == "embed"
        if wants_all or not self.settings.enable_chunked_prefill:
            return tokens
        # Scoring cannot cut an image whose tokens see each other.
        uncut = MOST_UNCUT_TOKENS if "image-attention" in self.features else 0
        return min(tokens, max(self.settings.max_num_seqs, _SCORING_ROWS) + uncut)
