"""What is being checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bedplate.plugin import SettingsError

_CHOSEN_BY_THE_KIT = (
    "data_parallel_size",
    "executor",
    "kv_connector",
    "pipeline_parallel_size",
    "tensor_parallel_size",
    "kv_cache_memory_bytes",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
    "revision",
    "warm_up",
)


@dataclass(frozen=True, kw_only=True)
class Target:
    device: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for `Engine`, such as `runner` and `simulate`."""
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.device.strip():
            raise SettingsError(
                "Name the device to check, with --device. `bedplate plugins` lists them."
            )
        for name in self.settings:
            if name in (*_CHOSEN_BY_THE_KIT, "device", "options", "plugins", "progress", "model"):
                raise SettingsError(f"Each check chooses {name} for itself. Leave it out.")
