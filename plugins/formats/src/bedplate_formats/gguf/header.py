"""Reads a GGUF file's header: its metadata, and where its tensors lie.

`gguf.GGUFReader` makes arrays for every token, which takes seconds, and believes any count that a
header claims. So the header is parsed here, with that package's tables of types.
"""

from __future__ import annotations

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from bedplate.plugin import ModelError, UnsupportedError
from bedplate_formats.gguf.choice import MAGIC

# The largest vocabularies take a seventh of the first and a third of the second.
MOST_HEADER_BYTES = 128 << 20
MOST_VALUES = 1 << 22
MOST_ENTRIES = 1 << 16
"""Of the metadata, and of the list of tensors."""

_VERSIONS = (2, 3)
_MOST_AXES = 4
_LENGTH_BYTES = 8
_STRUCT_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """One tensor's entry in a header."""

    path: Path
    name: str
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    kind: GGMLQuantizationType
    start_bytes: int
    size_bytes: int


@dataclass(frozen=True)
class Header:
    """A file's metadata, as Python's own values, and its tensors by name."""

    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(path: Path) -> Header:
    """Return the header. Raise `ModelError` if it is damaged, or a tensor lies outside the file."""
    try:
        if not path.is_file():
            raise ModelError(f"{path} is missing, or is no plain file. Copy or download it again.")
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise damaged(path, "it does not start as a GGUF file does")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return _Parser(path, content).parse()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def damaged(path: Path, reason: str) -> ModelError:
    return ModelError(
        f"{path} is truncated or damaged: {reason}. Download it again; "
        "in a git clone, run `git lfs pull`."
    )


class _Parser:
    def __init__(self, path: Path, content: mmap.mmap) -> None:
        self._path, self._content = path, content
        self._at = len(MAGIC)
        self._end = min(len(content), MOST_HEADER_BYTES)
        self._values_left = MOST_VALUES

    def parse(self) -> Header:
        (version,) = self._numbers("I")
        if version not in _VERSIONS:
            found = "is big-endian" if version >> 24 in _VERSIONS else f"has version {version}"
            raise UnsupportedError(
                f"{self._path} {found}, but Bedplate reads little-endian GGUF of versions 2 and 3. "
                "Download or convert it again."
            )
        num_tensors, num_keys = self._numbers("Q", 2)
        if max(num_tensors, num_keys) > MOST_ENTRIES:
            raise self._damaged(f"it claims {num_tensors:,} tensors and {num_keys:,} keys")
        metadata: dict[str, Any] = {}
        for _ in range(num_keys):
            if (key := self._text()) in metadata:
                raise self._damaged(f"it has the key {key[:100]!r} twice")
            metadata[key] = self._value()
        entries = [self._entry() for _ in range(num_tensors)]

        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 4 or alignment.bit_count() != 1:
            raise self._damaged("general.alignment is not a power of two, from 4 up")
        data_start = self._at + -self._at % alignment
        tensors: dict[str, TensorInfo] = {}
        free_from = 0
        for offset, name, shape, kind in sorted(entries):
            # Tensors that overlapped would let a small file ask for any amount of memory.
            if name in tensors or offset < free_from or offset % alignment:
                raise self._damaged(f"the tensor {name!r} is repeated or out of place")
            tensors[name] = self._locate(name, shape, kind, data_start + offset)
            free_from = offset + tensors[name].size_bytes
        return Header(metadata, tensors)

    def _value(self) -> Any:
        (kind,) = self._numbers("I")
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        (kind,), (count,) = self._numbers("I"), self._numbers("Q")
        return self._values(kind, count)

    def _values(self, kind: Any, count: int) -> list[Any]:
        self._values_left -= count
        if self._values_left < 0:
            raise self._damaged(f"its metadata claims over {MOST_VALUES:,} values")
        if kind == GGUFValueType.STRING:
            return self._texts(count)
        if kind not in _STRUCT_CODES:  # llama.cpp has no arrays of arrays either.
            raise self._damaged(f"a value in its metadata has the type {kind}")
        return list(self._numbers(_STRUCT_CODES[kind], count))

    def _entry(self) -> tuple[int, str, tuple[int, ...], int]:
        name, (num_axes,) = self._text()[:100], self._numbers("I")
        if not 1 <= num_axes <= _MOST_AXES:
            raise self._damaged(f"the tensor {name!r} claims {num_axes} axes")
        shape = self._numbers("Q", num_axes)[::-1]
        (kind,), (offset,) = self._numbers("I"), self._numbers("Q")
        return offset, name, shape, kind

    def _locate(self, name: str, shape: tuple[int, ...], number: int, start: int) -> TensorInfo:
        if number not in GGML_QUANT_SIZES:
            raise UnsupportedError(
                f"The tensor {name!r} in {self._path} has the type {number}, which the gguf "
                "package does not know. Upgrade that package, or choose a file of another type."
            )
        kind = GGMLQuantizationType(number)
        block_size, block_bytes = GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % block_size:
            raise self._damaged(f"the tensor {name!r} cannot be {list(shape)} in {kind.name}")
        size = math.prod(shape) // block_size * block_bytes
        if start + size > len(self._content):
            raise self._damaged(
                f"it has {len(self._content):,} bytes, but the tensor {name!r} ends at "
                f"{start + size:,}"
            )
        return TensorInfo(
            path=self._path, name=name, shape=shape, kind=kind, start_bytes=start, size_bytes=size
        )

    def _text(self) -> str:
        return self._texts(1)[0]

    def _texts(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, so this loop calls no method of ours."""
        content, at, end, texts = self._content, self._at, self._end, []
        for _ in range(count):
            start = at + _LENGTH_BYTES
            at = start + int.from_bytes(content[at:start], "little")
            if at > end:
                raise self._overrun()
            texts.append(content[start:at].decode(errors="replace"))
        self._at = at
        return texts

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, size_bytes: int) -> bytes:
        start, self._at = self._at, self._at + size_bytes
        if self._at > self._end:
            raise self._overrun()
        return self._content[start : self._at]

    def _overrun(self) -> ModelError:
        return self._damaged(f"its header goes on past {self._end:,} bytes")

    def _damaged(self, reason: str) -> ModelError:
        return damaged(self._path, reason)
