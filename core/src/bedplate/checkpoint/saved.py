"""Writes and reads saved checkpoints, our own format for weights as a device packed them.

Each rank's weights are a shard, which is stored in one or more parts.
"""

from __future__ import annotations

import os
import re
import secrets
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError

from bedplate.checkpoint.files import WEIGHTS, list_text_files
from bedplate.checkpoint.fingerprint import checksum
from bedplate.checkpoint.manifest import MANIFEST, SAVE_AGAIN, Part, ShardManifest, is_plain_name
from bedplate.modeling.headers import MappedReader, read_header
from bedplate.plugin import ModelError, PortableWeight, Progress, RequestError, SavedTensor
from bedplate.plugin.experimental import StoredTensor

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_PATTERN = "model-rank-{rank}-part-{part}.safetensors"
# A part is in memory while it is written.
DEFAULT_MAX_SIZE = 2 << 30

_FIELD = re.compile(r"\{(rank|part)(:0\d?\dd)?\}")


@dataclass(frozen=True)
class Shard:
    """What one rank wrote."""

    schemes: dict[str, str] = field(default_factory=dict)
    parts: dict[str, Part] = field(default_factory=dict)
    tensors: list[SavedTensor] = field(default_factory=list)


def check_pattern(pattern: object) -> str:
    """Return the pattern for the parts' file names, or raise `RequestError`."""
    if not (
        isinstance(pattern, str)
        and pattern.endswith(".safetensors")
        and is_plain_name(_FIELD.sub("0", pattern))
        and pattern != WEIGHTS  # Other programs would take it for their own format.
    ):
        raise RequestError(
            f"The pattern {pattern!r} cannot name parts. Use letters, digits, '_.+-', {{rank}} and "
            f"{{part}}, and end in .safetensors, as in {DEFAULT_PATTERN}.",
            "pattern",
        )
    return pattern


def write_parts(
    folder: Path,
    weights: Iterable[tuple[str, PortableWeight]],
    rank: int,
    pattern: str,
    max_size: int,
) -> Shard:
    """Write one rank's weights into `folder`, in parts of at most `max_size` bytes."""
    from safetensors.torch import save_file

    shard = Shard()

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for weight, portable in weights:
            shard.schemes[weight] = portable.scheme
            for key, tensor in portable.tensors.items():
                name, dtype = f"{weight}.{key}", str(tensor.dtype).removeprefix("torch.")
                saved = SavedTensor(name=name, dtype=dtype, shape=tuple(tensor.shape), rank=rank)
                shard.tensors.append(saved)
                yield name, tensor.contiguous()

    for number, group in enumerate(group_by_size(tensors(), max_size)):
        path = folder / pattern.format(rank=rank, part=number)
        if path.name in shard.parts:
            raise RequestError(
                f"There are several parts, so the pattern {pattern!r} needs {{part}} in it.",
                "pattern",
            )
        try:
            save_file(group, path)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        group.clear()
        shard.parts[path.name] = Part(
            rank=rank, size_bytes=path.stat().st_size, sha256=checksum(path)
        )
    return shard


def group_by_size(
    tensors: Iterable[tuple[str, Tensor]], max_size: int
) -> Iterator[dict[str, Tensor]]:
    """Yield groups of at most `max_size` bytes. A larger tensor gets a group of its own."""
    group: dict[str, Tensor] = {}
    size_bytes = 0
    for name, tensor in tensors:
        if group and size_bytes + tensor.nbytes > max_size:
            yield group
            group, size_bytes = {}, 0
        group[name] = tensor
        size_bytes += tensor.nbytes
    yield group


class ShardReader:
    """Reads one rank's weights. Creating it verifies the rank's parts and the names in them."""

    def __init__(
        self,
        folder: Path,
        manifest: ShardManifest,
        rank: int,
        weight_names: Iterable[str],
        progress: Progress,
    ) -> None:
        self._schemes = manifest.schemes
        self._reader = MappedReader()
        self._stored: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
        parts = {folder / name: part for name, part in manifest.parts.items() if part.rank == rank}
        for done, (path, part) in enumerate(parts.items(), start=1):
            _verify(path, part)
            for tensor in read_header(path, self._reader):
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
        tensors = {key: self._reader.read(x.path, x.name) for key, x in self._stored[name].items()}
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


@contextmanager
def staged(target: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary folder, then flush it and rename it to `target`: all or nothing."""
    check_target(target, overwrite)
    target.parent.mkdir(parents=True, exist_ok=True)
    work = target.with_name(f".{target.name[:100]}.partial-{secrets.token_hex(4)}")
    new, old = work / "new", work / "old"
    try:
        new.mkdir(parents=True)
        yield new
        for path in [*new.rglob("*"), new]:
            _flush(path)
        try:
            if check_target(target, overwrite):
                _check_nothing_is_lost(target, new)
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
        _flush(target.parent)
    finally:
        # If the old checkpoint could not be put back, this is all that is left of it.
        if target.exists() or not old.exists():
            shutil.rmtree(work, ignore_errors=True)


def check_target(target: Path, overwrite: bool) -> bool:
    """Raise unless saving to `target` is allowed. Return whether it replaces a checkpoint."""
    if target.exists() and target.samefile(Path()):
        raise RequestError(
            f"{target} is the current folder, which saving would replace. Name a new one in it.",
            "path",
        )
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return False
    if not (target / MANIFEST).is_file():
        raise RequestError(
            f"{target} exists, and is neither empty nor a sharded checkpoint. Choose another path.",
            "path",
        )
    if not overwrite:
        raise RequestError(
            f"{target} holds a checkpoint already. Choose another path, or ask to overwrite it.",
            "path",
        )
    return True


def _check_nothing_is_lost(target: Path, new: Path) -> None:
    ours = {path.name for path in new.iterdir()}
    ours.update(name.partition("/")[0] for name in list_text_files(target))
    for path in sorted(target.iterdir()):
        if path.name not in ours and not (path.suffix == ".safetensors" and path.is_file()):
            raise RequestError(
                f"Overwriting {target} would delete {path.name}, which is no part of a checkpoint. "
                "Move it, or choose another path.",
                "path",
            )


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
