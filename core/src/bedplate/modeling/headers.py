"""Reads safetensors files: headers and small tensors without torch, the rest by memory map."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, deserialize, safe_open

from bedplate.modeling.fields import read_json
from bedplate.plugin import DType, ModelError
from bedplate.plugin.experimental import StoredTensor

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

FLOAT_DTYPES: dict[str, DType] = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_CHUNK_BYTES = 1 << 20
_MOST_MAPPED_BYTES = 16 << 20


def read_index(index: Path) -> list[str]:
    """Return the files that a `.safetensors.index.json` lists, or raise `ModelError`."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index} has no weight_map. Download it again.")
    for name in weight_map.values():
        if not isinstance(name, str) or not _is_shard_name(name):
            raise ModelError(
                f"{index} names {name!r}, which is not a safetensors file inside its folder. "
                "Correct it or download it again."
            )
    return sorted(set(weight_map.values()))


def _is_shard_name(name: str) -> bool:
    # Check the name, not the real path: a hub snapshot's files all link to somewhere else.
    # PureWindowsPath understands both kinds of slash, and drive letters.
    path = PureWindowsPath(name)
    return path.suffix == ".safetensors" and not path.anchor and ".." not in path.parts


def read_safetensors(paths: Iterable[Path]) -> list[StoredTensor]:
    """List the files' tensors. Raise `ModelError` if a file is missing or truncated."""
    reader = MappedReader()
    return [tensor for path in paths for tensor in read_header(path, reader)]


def read_header(path: Path, reader: MappedReader) -> list[StoredTensor]:
    if not path.is_file():
        raise ModelError(f"{path} is missing. Copy or download the checkpoint again.")
    with _explaining(path), safe_open(path, framework="numpy") as file:
        views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return [
            StoredTensor(
                path=path,
                name=name,
                shape=tuple(view.get_shape()),
                dtype=view.get_dtype(),
                read=partial(reader.read, path, name),
            )
            for name, view in views.items()
        ]


def read_arrays(path: Path) -> dict[str, NDArray[np.float32] | None]:
    """Return a small file's tensors in float32, and None for one that is not F32, F16 or BF16."""
    with _explaining(path):
        stored = deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
    return {
        name: _as_floats(each["data"], each["dtype"]).reshape(each["shape"])
        if each["dtype"] in FLOAT_DTYPES
        else None
        for name, each in stored
    }


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error}. Check its permissions.") from error
    except SafetensorError as error:
        raise ModelError(
            f"{path} is truncated or damaged ({error}). Download it again; "
            "in a git clone, run `git lfs pull`."
        ) from error


def have_equal_bytes(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether two tensors are known to be the same. One that a plugin decodes is not."""
    if (first.shape, first.dtype) != (second.shape, second.dtype) or first.is_decoded:
        return False
    return all(a == b for a, b in zip(_chunks(first), _chunks(second), strict=True))


def read_floats(tensor: StoredTensor) -> NDArray[np.float32]:
    """Return the values of a tensor in a safetensors file, without importing torch."""
    return _as_floats(b"".join(_chunks(tensor)), tensor.dtype).reshape(tensor.shape)


def _as_floats(data: bytes, dtype: str) -> NDArray[np.float32]:
    import numpy as np  # A worker must set its environment first.

    if dtype == "BF16":  # numpy lacks it, but it is the upper half of a float32.
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, "<f2" if dtype == "F16" else "<f4").astype(np.float32)


def _chunks(tensor: StoredTensor) -> Iterator[bytes]:
    # safetensors cannot return bfloat16 without torch. `read_header` has validated this header.
    with tensor.path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, end = header[tensor.name]["data_offsets"]
        file.seek(start, 1)
        for at in range(start, end, _CHUNK_BYTES):
            yield file.read(min(_CHUNK_BYTES, end - at))


class MappedReader:
    """Reads tensors as views of a mapped file, which stays mapped while any of them lives."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._file: Any = None
        self._mapped_bytes = 0

    def read(self, path: Path, name: str) -> Tensor:
        # Pages once read count as resident until they are unmapped, so map afresh now and then.
        # Not for every tensor, since that parses the header again.
        if path != self._path or self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._file = safe_open(path, framework="pt")
            self._path, self._mapped_bytes = path, 0
        tensor: Tensor = self._file.get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        return tensor
