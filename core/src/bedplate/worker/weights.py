"""Where one model's weights are: on the device, parked on the host, or only on the disk."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile, gettempdir

import torch

from bedplate.checkpoint.files import CONFIG, weight_files
from bedplate.checkpoint.fingerprint import Fingerprint
from bedplate.checkpoint.loader import (
    Packer,
    drop_weights,
    export_weight,
    fill_weights,
    import_weight,
    open_checkpoint,
)
from bedplate.plugin import Device, ModelError, Ops, PortableWeight, Progress, Weight, WeightSpec
from bedplate.plugin.errors import summarise
from bedplate.worker.config import WorkerConfig
from bedplate.worker.phases import ignore_progress

_LOAD_ANEW = "call load() to serve the model as it now is"


class WeightStore:
    """The `Weight` objects last, since the model and what was compiled from it refer to them."""

    def __init__(
        self, launch: WorkerConfig, device: Device, ops: Ops, specs: Sequence[WeightSpec]
    ) -> None:
        self.ops = ops
        self.weights = {spec.name: Weight(spec=spec, data=None) for spec in specs}
        self._launch = launch
        self._is_on_host = device.torch_device == "cpu"
        self._fingerprint = Fingerprint(())
        self._parked: Packer | None = None

    def load(self, progress: Progress) -> Fingerprint:
        """Read the checkpoint as it now is. Until `settle`, `reload` still gives the older one."""
        folder = self._launch.folder
        fingerprint = Fingerprint(folder / name for name in [CONFIG, *weight_files(folder)])
        self._read(progress)
        if changed := fingerprint.first_changed():
            raise ModelError(f"{changed} changed while it was being loaded. Load it again.")
        return fingerprint

    def settle(self, fingerprint: Fingerprint | None = None) -> None:
        """The weights on the device are there to stay, or are not wanted again."""
        self._parked = None
        self._fingerprint = fingerprint or self._fingerprint

    def reload(self, progress: Progress) -> None:
        """Put back exactly the weights that were dropped."""
        if self._parked:
            fill_weights(self.weights, self._parked, self.ops, progress)
            return
        self._refuse_changes()
        self._read(progress)
        self._refuse_changes()

    def park(self) -> None:
        """Keep a copy on the host, from which `reload` works whatever becomes of the files."""
        if self._is_on_host:
            kept = {name: weight.data for name, weight in self.weights.items()}
            self._parked = lambda spec: kept[spec.name]
        else:
            exported, ops = dict(self.export(ignore_progress)), self.ops
            self._parked = lambda spec: import_weight(ops, spec, exported[spec.name])

    def insure(self) -> None:
        """Park them for a rollback, without taking memory that the next model's budget counts."""
        if self._is_on_host:
            spill, ops = Spill(self.export(ignore_progress)), self.ops
            self._parked = lambda spec: import_weight(ops, spec, spill[spec.name])
        else:
            self.park()

    def rely_on_disk(self) -> None:
        """Raise unless `reload` could do without a parked copy."""
        self._fingerprint.learn_contents()
        if changed := self.changed_file():
            raise ModelError(
                f"{changed} has changed, or been touched, since it was loaded, so the engine could "
                f"not wake from level 2. Sleep at level 1, or {_LOAD_ANEW}."
            )

    def changed_file(self) -> Path | None:
        return self._fingerprint.first_changed()

    def export(self, progress: Progress) -> Iterator[tuple[str, PortableWeight]]:
        """Give one weight at a time, but for those that are computed from the config."""
        for done, (name, weight) in enumerate(self.weights.items(), start=1):
            progress("Saving weights", done, len(self.weights))
            if weight.spec.compute is None:
                yield name, export_weight(self.ops, weight)

    def drop(self) -> None:
        drop_weights(self.weights.values())

    def _read(self, progress: Progress) -> None:
        launch = self._launch
        pack = open_checkpoint(launch.folder, launch.model_class, launch.config, self.ops, progress)
        fill_weights(self.weights, pack, self.ops, progress)

    def _refuse_changes(self) -> None:
        if changed := self.changed_file():
            raise ModelError(
                f"{changed} has changed on disk, or is gone, since its weights were dropped. "
                f"Waking would mix two models. Put the file back, or {_LOAD_ANEW}."
            )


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
