"""`Tensors`: hands out a file's tensors, so that what is left over can be refused."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from bedplate.plugin.experimental import StoredTensor
from bedplate_formats.gguf.header import TensorInfo
from bedplate_formats.gguf.model_file import ModelFile
from bedplate_formats.gguf.pieces import Piece, misshapen, stacked

SUFFIXES = {".weight": "", ".bias": "_bias"}


class Tensors:
    """The tensors that no weight has taken yet, by their names after a prefix."""

    def __init__(self, file: ModelFile, left: dict[str, TensorInfo], prefix: str) -> None:
        self.file, self.left, self._prefix = file, left, prefix

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self.left

    def info(self, name: str) -> TensorInfo:
        self.left.pop(self._prefix + name, None)
        return self.file.need(self._prefix + name)

    def take(self, name: str) -> Piece:
        return Piece.whole(self.info(name))

    def vector(self, name: str, size: int) -> Piece:
        """Take a tensor of this many values, whatever axes the converter gave it."""
        info = self.info(name)
        if Piece.whole(info).rows.stop * (info.shape[-1] if info.shape[1:] else 1) != size:
            raise misshapen(info, f"{size} values")
        return Piece.whole(replace(info, shape=(size,)))

    def split(self, joined: str, sizes: dict[str, int], suffix: str = ".weight") -> list[Piece]:
        """Take these modules' tensors, which the converter may have joined in one."""
        if joined + suffix in self:
            return self.take(joined + suffix).cut(*sizes.values())
        return [self.take(name + suffix).cut(size)[0] for name, size in sizes.items()]

    def renamed(self, name: str, modules: list[str]) -> Iterator[StoredTensor]:
        for suffix, ours in SUFFIXES.items():
            if modules[0] + suffix in self:
                yield stacked(name + ours, *(self.take(module + suffix) for module in modules))

    def drop(self, *names: str) -> None:
        """Take those of these tensors that are there, for no use."""
        for name in names:
            self.left.pop(self._prefix + name, None)
