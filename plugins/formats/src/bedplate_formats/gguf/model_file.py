"""A model's metadata and tensors, from one GGUF file or from several that it is split among."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bedplate.modeling import Fields
from bedplate.plugin import ModelError, UnsupportedError
from bedplate_formats.gguf.blocks import can_decode
from bedplate_formats.gguf.header import TensorInfo, read_header


class ModelFile:
    """The headers of a model's files, as one."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.path = paths[0]
        self.tensors: dict[str, TensorInfo] = {}
        for number, path in enumerate(paths):
            header = read_header(path)
            _check_split(Fields(header.metadata, file=str(path)), path, number, len(paths))
            if repeated := self.tensors.keys() & header.tensors.keys():
                raise ModelError(
                    f"{path} repeats the tensor {min(repeated)!r} of an earlier part. "
                    "Download the parts again."
                )
            self.tensors |= header.tensors
            if not number:
                self.metadata = header.metadata
        for info in self.tensors.values():
            if not can_decode(info.kind):
                raise UnsupportedError(
                    f"The tensor {info.name!r} in {info.path} has the type {info.kind.name}, which "
                    "the gguf package cannot decode. Choose a file of another type."
                )

        self.general = Fields(self.metadata, file=str(self.path))
        if self.general.text("general.type", "model") != "model":
            raise self.general.unsupported("general.type", "Give the file of a whole model.")
        self.architecture = self.general.text("general.architecture")
        prefix = f"{self.architecture}."
        self._own = _Watched(
            (key.removeprefix(prefix), value)
            for key, value in self.metadata.items()
            if key.startswith(prefix)
        )
        self.fields = Fields(self._own, prefix, str(self.path))
        """The architecture's own keys, without its name."""

    def unread_keys(self) -> list[str]:
        """Return the keys of `fields` that nobody has asked for, and that are not zero or false."""
        return [key for key, value in self._own.items() if value and key not in self._own.asked]

    def drop_tokenizer(self) -> None:
        """Forget the vocabulary, which is most of a header."""
        for key in [key for key in self.metadata if key.startswith("tokenizer.")]:
            del self.metadata[key]

    def need(self, name: str, num_axes: int | None = None) -> TensorInfo:
        """Return a tensor, or raise `ModelError`."""
        if name not in self.tensors:
            raise self.misfit(f"it lacks the tensor {name!r}")
        info = self.tensors[name]
        if num_axes and len(info.shape) != num_axes:
            raise self.misfit(f"the tensor {name!r} has the shape {list(info.shape)}")
        return info

    def misfit(self, reason: str) -> ModelError:
        return ModelError(
            f"{self.path} is not a whole {self.architecture} model as its metadata describes it: "
            f"{reason}. Download or convert it again."
        )


class _Watched(dict[str, Any]):
    """A mapping that remembers which keys were looked up."""

    def __init__(self, items: Any) -> None:
        super().__init__(items)
        self.asked: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)


def _check_split(fields: Fields, path: Path, number: int, count: int) -> None:
    stated = fields.count("split.no", 0, least=0), fields.count("split.count", 0, least=0) or 1
    if stated != (number, count):
        raise ModelError(
            f"{path} is part {stated[0] + 1} of {stated[1]} by its metadata, but part {number + 1} "
            f"of {count} by its name. Keep the parts together, under the names that they were "
            "published with, such as model-00001-of-00003.gguf."
        )
