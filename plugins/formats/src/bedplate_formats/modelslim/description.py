"""`quant_model_description.json`, which gives each tensor's type."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bedplate.modeling import read_json
from bedplate.plugin import UnsupportedError
from bedplate.plugin.experimental import Checkpoint, Repository

FLOAT, DYNAMIC, SPARSE, COMPRESSED = "FLOAT", "W8A8_DYNAMIC", "W8A8S", "W8A8SC"
STATIC = ("W8A8", SPARSE)
MIXED = "W8A8_MIX"
"""Its matrices have the tensors of both methods. The dynamic one clips no input, so it is used."""

_TYPES = (FLOAT, *STATIC, DYNAMIC, MIXED, COMPRESSED)
_OTHER_QUANTISATION = ("kv_quant_type", "kv_cache_type", "fa_quant_type")
_ADVICE = "Use a W8A8 export without it, or the unquantised model."


def read_types(path: Path) -> dict[str, str]:
    """Return the type of each `.weight`. Refuse what is not W8A8, before any is downloaded."""
    raw = read_json(path)
    for key in _OTHER_QUANTISATION:
        if raw.get(key) not in (None, "", FLOAT):
            raise UnsupportedError(
                f"{path} has {key}={raw[key]!r}: a quantised cache or attention. {_ADVICE}"
            )
    # Under `optional`, the same key is a rotation that the weights already have.
    if isinstance(metadata := raw.get("metadata"), dict) and "quarot" in metadata:
        raise UnsupportedError(f"{path} has metadata.quarot: rotations at run time. {_ADVICE}")
    types = {name: kind for name, kind in raw.items() if name.endswith(".weight")}
    for name, kind in types.items():
        if kind not in _TYPES:
            raise UnsupportedError(
                f"{path} gives {name!r} the type {kind!r}, and Bedplate reads only "
                f"{', '.join(_TYPES)}. {_ADVICE}"
            )
    return types


class DescribedCheckpoint(Checkpoint):
    """What both kinds of ModelSlim's folders have in common."""

    weight_files: Sequence[Path]

    def __init__(self, repository: Repository, description: Path, types: Mapping[str, str]) -> None:
        self.path = self.folder = repository.folder
        self.description, self.types = description, types

    def config(self) -> Mapping[str, Any]:
        """ModelSlim's older exports describe themselves there too."""
        raw = read_json(self.folder / "config.json")
        return {key: value for key, value in raw.items() if key != "quantization_config"}

    def files(self) -> Sequence[Path]:
        return [self.folder / "config.json", self.description, *self.weight_files]

    def describe(self) -> Mapping[str, str]:
        kinds = sorted(set(self.types.values()) - {FLOAT})
        return {"checkpoint": f"ModelSlim, {' and '.join(kinds) or 'with plain weights'}"}

    @property
    def has_weights(self) -> bool:
        """A hub model is described before they are downloaded, too."""
        return all(path.exists() for path in self.weight_files)
