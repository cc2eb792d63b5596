"""Checking a sharded checkpoint's parts, and reading its weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from bedplate.models.files import checksum
from bedplate.models.headers import StoredTensor, read_header
from bedplate.models.mapping import MappedReader
from bedplate.models.sharded.manifest import MANIFEST, SAVE_AGAIN, Part, ShardManifest
from bedplate.plugin import ModelError, PortableWeight, Progress


class ShardReader:
    def __init__(
        self,
        folder: Path,
        manifest: ShardManifest,
        rank: int,
        weight_names: Iterable[str],
        progress: Progress,
    ) -> None:
        """Refuse anything that is wrong with the files, before a weight is read."""
        self._schemes = manifest.schemes
        self._reader = MappedReader()
        self._stored: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
        parts = {folder / name: part for name, part in manifest.parts.items() if part.rank == rank}
        for done, (path, part) in enumerate(parts.items(), start=1):
            _verify(path, part)
            for tensor in read_header(path):
                weight, _, key = tensor.name.rpartition(".")
                self._stored[weight][key] = tensor
            progress("Verifying parts", done, len(parts))

        wanted = set(weight_names)
        advice = f"Check that config.json and {MANIFEST} are those that were saved with it."
        for name in sorted(wanted - (self._stored.keys() & self._schemes.keys())):
            raise ModelError(f"The checkpoint in {folder} lacks the weight {name!r}. {advice}")
        for name in sorted(self._stored.keys() - wanted):
            raise ModelError(f"The model has no use for the weight {name!r} in {folder}. {advice}")

    def read(self, name: str) -> PortableWeight:
        tensors = {key: self._reader.read(stored) for key, stored in self._stored[name].items()}
        return PortableWeight(scheme=self._schemes[name], tensors=tensors)


def _verify(path: Path, part: Part) -> None:
    try:
        if (size_bytes := path.stat().st_size) != part.size_bytes:
            raise ModelError(
                f"{path} is damaged: it has {size_bytes:,} bytes, not the {part.size_bytes:,} "
                f"that were saved. {SAVE_AGAIN}"
            )
        if checksum(path) != part.sha256:
            raise ModelError(
                f"{path} is damaged: its checksum is not the one in {MANIFEST}. {SAVE_AGAIN}"
            )
    except FileNotFoundError:
        raise ModelError(f"{path} is missing. {SAVE_AGAIN}") from None
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
