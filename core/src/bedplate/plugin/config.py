"""The model and the settings together, as hooks receive them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from bedplate.plugin.placement import Placement
from bedplate.plugin.settings import DTYPE_BYTES, DType, Options, Settings
from bedplate.plugin.spec import ModelSpec

OptionsT = TypeVar("OptionsT", bound=Options)

# Scoring wants a row of logits for each prompt token. This many a step keeps it quick
# without reserving a vocabulary's worth of memory for every token.
_SCORING_ROWS = 64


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
class Config:
    """Frozen once `bedplate_adjust_config` has settled."""

    model: ModelSpec
    """In a worker, only its own layers, heads, MLP width and vocabulary: a smaller model."""
    settings: Settings
    given: frozenset[str] = frozenset()
    """The settings that the user chose; the others began as defaults."""
    adjustments: tuple[Adjustment, ...] = ()
    plugin_options: Mapping[str, Options] = field(default_factory=dict)
    """By plugin name. `options` is the typed way in."""
    placement: Placement = field(default_factory=Placement)
    """In a worker, its own."""

    def options(self, kind: type[OptionsT]) -> OptionsT:
        """Return the user's options of the class that a plugin's `Manifest` names."""
        return next(
            (found for found in self.plugin_options.values() if type(found) is kind), kind()
        )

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
        """No sequence in any step is longer."""
        return self.settings.max_model_len or self.model.max_positions

    @property
    def max_blocks_per_seq(self) -> int:
        """No block table is longer."""
        return -(-self.max_model_len // self.settings.block_size)

    @property
    def num_state_slots(self) -> int:
        """Each running sequence has one, if the model has recurrent state."""
        return self.settings.max_num_seqs if self.model.state_size else 0

    @property
    def state_bytes(self) -> int:
        """The size of all recurrent state, without padding, the scratch slot included."""
        slot_bytes = self.model.state_size * DTYPE_BYTES[self.settings.mamba_cache_dtype]
        return (self.num_state_slots + 1) * slot_bytes

    @property
    def max_rows(self) -> int:
        """No step wants more rows of logits."""
        tokens = self.settings.max_num_batched_tokens
        if self.model.feeds_stage or not self.settings.enable_chunked_prefill:
            return tokens
        return min(tokens, max(self.settings.max_num_seqs, _SCORING_ROWS))
