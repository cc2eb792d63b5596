"""The `folder` KV connector: engines share cached prompts through a folder that all can reach.

An entry holds the keys and values of a few tokens, so that engines' block sizes may differ. Its
file has a line with the version and a checksum, and then safetensors. Every engine imports this
module before its device's environment is set, so torch is imported only inside functions.
"""

from __future__ import annotations

import fcntl
import hashlib
import math
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal

from pydantic import ByteSize, Field, field_validator

from bedplate.plugin import Cache, Config, Logger, Manifest, Options, SettingsError, hookimpl
from bedplate.plugin.experimental import KvConnector, KvEntries, Prefix, Transfer

if TYPE_CHECKING:
    from torch import Tensor

VERSION = 2
"""The format's version, which is part of every key. Raise it if a checkpoint's entries change."""
_ENTRY_TOKENS = 16

_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.kv")
_LEDGER = ".bedplate-kv-size"
"""The file that writers lock. It has a bound on the entries' size, which saves most listings."""
_PARTIAL = ".bedplate-kv-partial"
_LOCK_WAIT_S = 2.0
_CLOSE_WAIT_S = 5.0
_SPARE_SHARE = 0.1
"""How much of a full folder is emptied at once."""

_log = Logger("folder")


class FolderOptions(Options):
    """The options `folder.*`."""

    path: Path | None = Field(None, description="The shared folder. It is made if need be.")
    max_size: ByteSize = Field(
        ByteSize(10 << 30), ge=1, description="Most bytes of entries in it, such as 10GiB."
    )
    role: Literal["both", "producer", "consumer"] = Field(
        "both", description="A producer only writes, and a consumer only reads."
    )

    @field_validator("path", mode="before")
    @classmethod
    def _refuse_blank(cls, path: object) -> object:
        if isinstance(path, str) and not path.strip():
            raise ValueError("should name a folder")
        return path


manifest = Manifest(contract=1, options=FolderOptions)


@hookimpl
def bedplate_adjust_config(config: Config) -> None:
    if config.settings.kv_connector == "folder" and config.options(FolderOptions).path is None:
        raise SettingsError("The KV connector 'folder' needs a folder. Set the option folder.path.")


@hookimpl
def bedplate_kv_connector(config: Config, checksum: str) -> KvConnector:
    return FolderConnector(config, checksum)


class FolderConnector(KvConnector):
    """Copies one rank's cache blocks to entries in the folder, and back.

    Only its two threads touch the folder, so a slow disk holds up no step.
    """

    supports_salt = True

    def __init__(self, config: Config, checksum: str) -> None:
        options, block_size = config.options(FolderOptions), config.settings.block_size
        assert options.path
        self._role = options.role
        try:
            path = options.path.expanduser().absolute()
            self._folder = Folder(path, options.max_size, is_written=self._role != "consumer")
        except (OSError, ValueError, RuntimeError) as error:
            raise SettingsError(
                f"Cannot keep KV entries in {options.path}: {error}. Choose another folder.path."
            ) from error
        tokens = math.gcd(block_size, _ENTRY_TOKENS)
        self._per_block = block_size // tokens
        self._entries = KvEntries(config, checksum, version=VERSION, entry_tokens=tokens)
        self._shapes = self._entries.shapes
        self._reader = ThreadPoolExecutor(1, "bedplate-folder-reader")
        self._writer = ThreadPoolExecutor(1, "bedplate-folder-writer")

    def handshake(self) -> Mapping[str, Any]:
        return {"path": str(self._folder.path), "role": self._role, **self._entries.identity}

    def load(self, prefix: Prefix, num_present: int, cache: Cache) -> Transfer[int]:
        if self._role == "producer":
            return 0
        keys = self._entries.keys(prefix)

        def fetch(indices: range) -> Future[list[Mapping[str, Tensor]]]:
            return self._reader.submit(self._read_blocks, keys, indices)

        return (yield from self._entries.fill(prefix, num_present, cache, fetch))

    def save(self, prefix: Prefix, cache: Cache) -> Transfer[None]:
        if self._role == "consumer":
            return
        keys, now_ns = self._entries.keys(prefix), time.time_ns()
        # A prompt's end is useless without its start, so it is dated earlier, to be evicted first.
        dates = {key: now_ns - 1000 * index for index, key in enumerate(keys)}
        future: Future[Any] = self._writer.submit(self._touch, dates)
        try:
            yield future
            missing = future.result()
            indices = sorted({n // self._per_block for n, key in enumerate(keys) if key in missing})
            for first in range(0, len(indices), self._entries.batch_blocks):
                batch: dict[str, dict[str, Tensor]] = {}
                for index in indices[first : first + self._entries.batch_blocks]:
                    pieces = self._split_block(cache, prefix.blocks[index])
                    own = zip(self._keys_of_block(keys, index), pieces, strict=True)
                    batch |= {key: tensors for key, tensors in own if key in missing}
                    yield None
                yield future  # The last batch was being written while this one was read.
                if not future.result():
                    return
                future = self._writer.submit(self._write, batch, dates)
            yield future
            future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        for thread in self._reader, self._writer:
            with suppress(RuntimeError):  # As Python exits, it has already ended the threads.
                # A thread that is stuck in a dead mount cannot be joined.
                is_idle = bool(wait([thread.submit(lambda: None)], _CLOSE_WAIT_S).done)
                thread.shutdown(wait=is_idle, cancel_futures=True)

    def _touch(self, dates: Mapping[str, int]) -> set[str]:
        """Date these entries, and return the keys of those that are missing."""
        return {key for key, date_ns in dates.items() if not self._folder.touch(key, date_ns)}

    def _write(self, batch: Mapping[str, Mapping[str, Tensor]], dates: Mapping[str, int]) -> bool:
        """Write entries for as long as they fit, and return whether all did."""
        # Another save of the same prompt may have written some since they were found missing.
        new = [key for key in batch if not self._folder.touch(key, dates[key])]
        return all(self._folder.write(key, _encode(key, batch[key]), dates[key]) for key in new)

    def _keys_of_block(self, keys: Sequence[str], index: int) -> Sequence[str]:
        return keys[index * self._per_block : (index + 1) * self._per_block]

    def _split_block(self, cache: Cache, block: int) -> list[dict[str, Tensor]]:
        halves = (half for layer in cache.paged_layers for half in cache.read_block(layer, block))
        pieces = zip(*(half.chunk(self._per_block) for half in halves), strict=True)
        return [dict(zip(self._shapes, each, strict=True)) for each in pieces]

    def _read_blocks(self, keys: Sequence[str], indices: range) -> list[Mapping[str, Tensor]]:
        blocks: list[Mapping[str, Tensor]] = []
        for index in indices:
            if (tensors := self._read_block(self._keys_of_block(keys, index))) is None:
                break
            blocks.append(tensors)
        return blocks

    def _read_block(self, keys: Sequence[str]) -> dict[str, Tensor] | None:
        import torch

        entries = []
        most_bytes = sum(4 * math.prod(shape) + 256 for shape in self._shapes.values()) + 256
        for key in keys:
            if (content := self._folder.read(key, most_bytes)) is None:
                return None
            if (tensors := _decode(key, content, self._shapes)) is None:
                _log.warning(
                    f"{self._folder.path_of(key)} is damaged or foreign, so it is not used."
                )
                self._folder.discard(key)
                return None
            entries.append(tensors)
        return {name: torch.cat([entry[name] for entry in entries]) for name in self._shapes}


def _encode(key: str, tensors: Mapping[str, Tensor]) -> bytes:
    import torch
    from safetensors.torch import save

    copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    body = save(copies)
    return b"\n".join((_first_line(key, body), body))


def _decode(
    key: str, content: bytes, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Tensor] | None:
    """Return an entry's tensors, or None unless it is whole and was written for this key."""
    from safetensors import SafetensorError
    from safetensors.torch import load

    line, _, body = content.partition(b"\n")
    if line != _first_line(key, body):
        return None
    try:
        tensors = load(body)
    except SafetensorError:
        return None
    return tensors if {name: x.shape for name, x in tensors.items()} == shapes else None


def _first_line(key: str, body: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(body)
    return f"bedplate-kv {VERSION} {digest.hexdigest()}".encode()


class Folder:
    """Entries of bounded total size, shared by many processes. Other files are left alone."""

    def __init__(self, path: Path, max_bytes: int, *, is_written: bool) -> None:
        self.path = path
        self._max_bytes = max_bytes
        path.mkdir(parents=True, exist_ok=True)
        if is_written:
            self._open_ledger().close()

    def path_of(self, key: str) -> Path:
        return self.path / f"{key}.kv"

    def read(self, key: str, most_bytes: int) -> bytes | None:
        try:
            with self.path_of(key).open("rb") as file:
                return file.read(most_bytes)
        except FileNotFoundError:
            return None

    def touch(self, key: str, date_ns: int) -> bool:
        """Set an entry's date, and return whether the entry exists."""
        try:
            os.utime(self.path_of(key), ns=(date_ns, date_ns))
        except FileNotFoundError:
            return False
        except PermissionError:  # It belongs to another user.
            pass
        return True

    def discard(self, key: str) -> None:
        with suppress(OSError):  # A consumer may lack the permission.
            self.path_of(key).unlink()

    def write(self, key: str, content: bytes, date_ns: int) -> bool:
        """Add an entry. Return False if it would fit only by evicting newer ones."""
        with self._locked() as ledger:
            noted = ledger.read(32)
            total = int(noted) if noted.isdigit() else self._max_bytes
            if total + len(content) > self._max_bytes:
                total = self._make_room(len(content), date_ns)
            fits = total + len(content) <= self._max_bytes
            # The ledger first, so that a killed writer leaves it too high rather than too low.
            ledger.seek(0)
            ledger.write(b"%020d" % (total + fits * len(content)))
            ledger.truncate()
            if fits:
                partial = self.path / _PARTIAL
                partial.unlink(missing_ok=True)
                partial.write_bytes(content)
                os.utime(partial, ns=(date_ns, date_ns))
                partial.replace(self.path_of(key))
        return fits

    def _make_room(self, size_bytes: int, date_ns: int) -> int:
        """Evict the oldest entries if need be, with room to spare. Return the size of the rest."""
        entries = []
        for path in self.path.iterdir():
            with suppress(FileNotFoundError):
                if _ENTRY_NAME.fullmatch(path.name):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        total = sum(size for _, size, _ in entries)
        if size_bytes <= self._max_bytes < total + size_bytes:
            target = self._max_bytes * (1 - _SPARE_SHARE)
            for written_ns, size, path in sorted(entries):
                if written_ns >= date_ns or total + size_bytes <= target:
                    break
                path.unlink(missing_ok=True)
                total -= size
        return total

    def _open_ledger(self) -> BinaryIO:
        descriptor = os.open(self.path / _LEDGER, os.O_RDWR | os.O_CREAT, 0o666)
        return os.fdopen(descriptor, "r+b", buffering=0)

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        """Yield the locked ledger. The wait is short, since its holder may have been stopped."""
        deadline = time.monotonic() + _LOCK_WAIT_S
        with self._open_ledger() as ledger:
            while not _try_lock(ledger):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"another process keeps {self.path / _LEDGER} locked")
                time.sleep(0.001)
            yield ledger


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
