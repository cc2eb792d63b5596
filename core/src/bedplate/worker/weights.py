"""Moves one model's weights between its checkpoint, the device and a copy on the host."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from tempfile import TemporaryFile, gettempdir
from typing import Any, NamedTuple

import torch

from bedplate.checkpoint.fingerprint import Fingerprint
from bedplate.checkpoint.loader import Loader, Packer, fill_weights
from bedplate.checkpoint.manifest import read_manifest
from bedplate.checkpoint.portable import export_weight, import_weight
from bedplate.modeling.adapters import attach_slots
from bedplate.plugin import (
    Device,
    Model,
    ModelError,
    Ops,
    PortableWeight,
    Progress,
    UnsupportedError,
    Weight,
    WeightSpec,
)
from bedplate.plugin.errors import summarise
from bedplate.plugin.experimental import Checkpoint
from bedplate.worker.config import WorkerConfig
from bedplate.worker.phases import ignore_progress

_LOAD_AGAIN = "call load() to serve the model as it now is"


class Source(NamedTuple):
    """Where the weights were read from."""

    checkpoint: Checkpoint
    fingerprint: Fingerprint
    facts: Mapping[str, str]
    """What the checkpoint holds, and what became of it."""


class WeightStore:
    """One model's weights on this rank.

    Only their data comes and goes: the model and its compiled graphs keep the `Weight` objects.
    """

    def __init__(
        self, worker_config: WorkerConfig, device: Device, ops: Ops, specs: Sequence[WeightSpec]
    ) -> None:
        self.ops = ops
        self.weights = {spec.name: Weight(spec=spec, data=None) for spec in specs}
        attach_slots(self.weights, worker_config.config)
        self._worker_config = worker_config
        self._device = device
        self._kept: dict[str, Any] = {}
        """Packed weights that stay where they are during a sleep, since that is on the host."""
        self._source = Source(worker_config.checkpoint, Fingerprint(()), {})
        self._copy: Packer | None = None
        """Gives the weights back after `offload` or `back_up`."""

    def load(self, checkpoint: Checkpoint, progress: Progress) -> Source:
        """Read a checkpoint as it now is. Until `settle`, `reload` still gives the older one."""
        fingerprint = Fingerprint(checkpoint.files())
        facts = self._read(checkpoint, progress)
        if changed := fingerprint.first_changed():
            raise ModelError(f"{changed} changed while it was being loaded. Load it again.")
        return Source(checkpoint, fingerprint, facts)

    def settle(self, source: Source | None = None) -> None:
        """Drop the copy. With what `load` returned, reload that checkpoint from now on."""
        self._copy = None
        self._source = source or self._source
        kept, self._kept = self._kept, {}
        for name, data in kept.items():
            if data is not (weight := self.weights[name]).data:
                self.ops.drop(Weight(spec=weight.spec, data=data))

    def reload(self, progress: Progress) -> None:
        """Put back exactly the weights that were dropped."""
        if self._copy:
            fill_weights(self.weights, self._copy, self.ops, progress)
            return
        self.refuse_changes()
        self._read(self._source.checkpoint, progress)
        self.refuse_changes()

    def offload(self) -> None:
        """Keep a copy on the host, from which `reload` works whatever becomes of the files."""
        if self._device.shares_host_memory():
            kept = self._kept = {name: weight.data for name, weight in self.weights.items()}
            self._copy = lambda spec: kept[spec.name]
        else:
            exported, ops = dict(self.export(ignore_progress)), self.ops
            self._copy = lambda spec: import_weight(ops, spec, exported[spec.name])

    def back_up(self) -> None:
        """Keep a copy for a rollback, without taking memory from the next model's budget."""
        if self._device.shares_host_memory():
            file, ops = _WeightFile(self.export(ignore_progress)), self.ops
            self._copy = lambda spec: import_weight(ops, spec, file[spec.name])
        else:
            self.offload()

    def check_reloadable(self) -> None:
        """Raise unless `reload` could read the same weights from the checkpoint."""
        self._source.fingerprint.learn_contents()
        if changed := self._source.fingerprint.first_changed():
            raise ModelError(
                f"{changed} has changed, or been touched, since it was loaded, so the engine could "
                f"not wake from level 2. Sleep at level 1, or {_LOAD_AGAIN}."
            )

    def export(self, progress: Progress) -> Iterator[tuple[str, PortableWeight]]:
        """Yield the weights one at a time, except those that are computed from the config."""
        for done, (name, weight) in enumerate(self.weights.items(), start=1):
            progress("Saving weights", done, len(self.weights))
            if weight.spec.compute is None:
                yield name, export_weight(self.ops, weight)

    def calibrate(
        self, model: Model, texts: Sequence[Sequence[int]], progress: Progress
    ) -> Mapping[str, PortableWeight]:
        """Return the weights that a plugin rounds better, having seen the model read the texts."""
        checkpoint, config = self._source.checkpoint, self._worker_config.config
        if (manifest := read_manifest(checkpoint.folder)) and manifest.quantization:
            raise UnsupportedError(f"{checkpoint.path} is quantised. Calibrate its original.")
        if changed := self._source.fingerprint.first_changed():
            raise UnsupportedError(f"{changed} has changed since it was loaded. Load it again.")
        read = Loader(checkpoint, type(model), config, self.ops, progress).read_values
        if (weights := self._worker_config.hooks.calibrate(model, texts, read, progress)) is None:
            raise UnsupportedError("No plugin can calibrate this model. Save it without.")
        return weights

    def drop(self) -> None:
        """Free the weights' data at once, even if something still refers to the model."""
        with ExitStack() as undo:
            for name, weight in self.weights.items():
                data, weight.data = weight.data, None
                if data is not None and data is not self._kept.get(name):
                    undo.callback(self.ops.drop, Weight(spec=weight.spec, data=data))

    def _read(self, checkpoint: Checkpoint, progress: Progress) -> Mapping[str, str]:
        model_class, config = self._worker_config.model_class, self._worker_config.config
        schemes = self._device.capabilities.schemes
        loader = Loader(checkpoint, model_class, config, self.ops, progress, schemes)
        fill_weights(self.weights, loader, self.ops, progress)
        return {**checkpoint.describe(), **loader.describe()}

    def refuse_changes(self) -> None:
        if changed := self._source.fingerprint.first_changed():
            raise ModelError(
                f"{changed} has changed on disk, or is gone, since it was loaded. "
                f"Reading it now would mix two models. Put the file back, or {_LOAD_AGAIN}."
            )


class _WeightFile:
    """Weights in a temporary file, which is deleted with this object."""

    def __init__(self, weights: Iterable[tuple[str, PortableWeight]]) -> None:
        self._index: dict[str, tuple[int, PortableWeight]] = {}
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
        start, outline = self._index[name]
        self._file.seek(start)
        tensors = {key: torch.empty_like(t, device="cpu") for key, t in outline.tensors.items()}
        for tensor in tensors.values():
            self._file.readinto(_bytes_of(tensor))
        return PortableWeight(scheme=outline.scheme, tensors=tensors)

    def _write(self, name: str, weight: PortableWeight) -> None:
        tensors = {key: tensor.contiguous() for key, tensor in weight.tensors.items()}
        shapes = {key: tensor.to("meta") for key, tensor in tensors.items()}
        outline = PortableWeight(scheme=weight.scheme, tensors=shapes)
        self._index[name] = self._file.tell(), outline
        for tensor in tensors.values():
            self._file.write(_bytes_of(tensor))


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
