"""Weights set aside in a file that no other program can change, and that goes with the process."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from tempfile import TemporaryFile, gettempdir

import torch

from bedplate.plugin import ModelError, PortableWeight
from bedplate.worker.plugins import summarise


class Spill:
    def __init__(self, weights: Iterable[tuple[str, PortableWeight]]) -> None:
        self._outlines: dict[str, tuple[int, PortableWeight]] = {}
        """Each weight's place in the file, and its tensors' shapes and types."""
        try:
            self._file = TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.raw.close)
            for name, weight in weights:
                self._write(name, weight)
            self._file.flush()
        except OSError as error:
            raise ModelError(
                f"Cannot keep the present model in {gettempdir()} for a rollback: "
                f"{summarise(error)}. Make room there, set TMPDIR, or call unload() first."
            ) from error

    def __getitem__(self, name: str) -> PortableWeight:
        start, outline = self._outlines[name]
        self._file.seek(start)
        tensors = {key: torch.empty_like(t, device="cpu") for key, t in outline.tensors.items()}
        for tensor in tensors.values():
            self._file.readinto(_bytes_of(tensor))
        return PortableWeight(scheme=outline.scheme, tensors=tensors)

    def _write(self, name: str, weight: PortableWeight) -> None:
        tensors = {key: tensor.contiguous() for key, tensor in weight.tensors.items()}
        shapes = {key: tensor.to("meta") for key, tensor in tensors.items()}
        outline = PortableWeight(scheme=weight.scheme, tensors=shapes)
        self._outlines[name] = self._file.tell(), outline
        for tensor in tensors.values():
            self._file.write(_bytes_of(tensor))


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
