"""What produced a batch's records, so that `--resume` does not mix results of different setups."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bedplate import SamplingParams, SettingsError
from bedplate.plugin import Config


@dataclass(frozen=True)
class Provenance:
    """The model's checksum, and the settings that change its replies. Every record has both."""

    model_sha256: str
    settings: Mapping[str, Any]

    def difference_from(self, present: Provenance) -> str | None:
        """Return why the `present` run cannot add to records of this provenance, or None."""
        if self.model_sha256 != present.model_sha256:
            return (
                "was made by another model: its weights, config, tokenizer or chat template were "
                "not these. To go on, restore the files, or give a hub model's former --revision"
            )
        for name in sorted({*self.settings, *present.settings}):
            if self.settings.get(name) != present.settings.get(name):
                return (
                    f"was made with {self._show(name)}, but this run has {present._show(name)}. "
                    "To go on, use the same"
                )
        return None

    def _show(self, name: str) -> str:
        flag = f"--{name.replace('_', '-')}"
        return f"{flag} {self.settings[name]!r}" if name in self.settings else f"no {flag}"


def model_name(model: str) -> str:
    """Return a hub name as it is, and a folder or a file as its absolute path."""
    return str(Path(model).resolve()) if Path(model).exists() else model


def result_settings(
    config: Config, defaults: SamplingParams, adapters: Mapping[str, str]
) -> dict[str, Any]:
    """Return the settings that change replies by more than sampling noise or rounding.

    The others may differ on resuming, so that a run that ran out of memory can go on with smaller
    limits, or on another device.
    """
    settings = {
        "dtype": config.dtype,
        "quantization": config.settings.quantization,
        "kv_cache_dtype": config.kv_cache_dtype
        if config.kv_cache_dtype in ("fp8", "int8")
        else None,
        "chat_template": _digest_template(config.settings.chat_template),
        "adapter": dict(adapters) or None,
        **defaults.model_dump(mode="json", exclude_unset=True, exclude={"seed", "cache_salt"}),
    }
    return {name: value for name, value in settings.items() if value is not None}


def _digest_template(path: Path | None) -> str | None:
    """Return a digest of the file's text, since its path says nothing of what it holds."""
    if path is None:
        return None
    if not path.is_file():  # The engine has read it, and a pipe would now seem empty.
        raise SettingsError(f"The chat template {path} is not a regular file. Save it as one.")
    return f"sha256:{hashlib.sha256(path.read_text(encoding='utf-8-sig').encode()).hexdigest()}"
