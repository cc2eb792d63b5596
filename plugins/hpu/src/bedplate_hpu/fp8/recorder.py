"""Measuring: the peak of each module's inputs, in the JSON that Neural Compressor writes."""

from __future__ import annotations

import json
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bedplate.plugin import Cache, Config, DeviceError, Logger, WeightSpec, write_atomically
from bedplate_hpu.fp8.config import QuantConfig
from bedplate_hpu.fp8.modules import Module, cache_modules, module_of

_log = Logger("hpu")


class Recorder:
    """It writes after each step that raises a peak, so a run that is killed loses nothing."""

    def __init__(self, config: Config, quant_config: QuantConfig) -> None:
        self._config, self._recipe = config, quant_config.recipe
        self.path = quant_config.file_of(config)
        self._peaks: dict[str, list[float]] = {}
        """For each module: that of its input, and for experts those of their outputs after it."""
        self._seen: list[tuple[str, Tensor]] | None = None
        self._layers: dict[int, int] = {}
        with self._explaining():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path.parent).close()

    @contextmanager
    def recording(self, cache: Cache) -> Iterator[None]:
        """Measure the ops of the block, which must not be in a graph."""
        self._layers = {id(each): index for index, each in enumerate(cache.layers)}
        seen = self._seen = []
        try:
            yield
        finally:
            self._seen = None
        if seen:
            self._merge(seen)

    def observe(self, spec: WeightSpec, x: Tensor, *outputs: Tensor) -> None:
        self._note(module_of(spec, self._config), x, *outputs)

    def observe_cache(self, layer_cache: Any, key: Tensor, value: Tensor) -> None:
        if self._seen is not None:
            of_keys, of_values = cache_modules(self._layers[id(layer_cache)], self._config)
            self._note(of_keys, key)
            self._note(of_values, value)

    def _note(self, module: Module | None, x: Tensor, *outputs: Tensor) -> None:
        if self._seen is not None and module and self._recipe.covers(module):
            peaks = [x.abs().amax(), *outputs]
            self._seen.append((module.name, torch.cat([p.float().view(-1) for p in peaks])))

    def _merge(self, seen: list[tuple[str, Tensor]]) -> None:
        before = dict(self._peaks)
        found = torch.cat([peaks for _, peaks in seen]).cpu()
        sizes = [len(peaks) for _, peaks in seen]
        for (name, _), peaks in zip(seen, found.split_with_sizes(sizes), strict=True):
            new = [x if math.isfinite(x) else 0 for x in peaks.tolist()]
            self._peaks[name] = list(map(max, self._peaks.get(name, new), new))
        if self._peaks != before:
            with self._explaining():
                if not before:
                    self._set_aside()
                self._write()

    def _set_aside(self) -> None:
        """Neural Compressor keeps older measurements too."""
        older = [x for x in (self.path, self.path.with_suffix(".npz")) if x.exists()]
        if older:
            prefix = time.strftime("backup-%Y%m%d-%H%M%S-")
            folder = Path(tempfile.mkdtemp(prefix=prefix, dir=self.path.parent))
            for path in older:
                path.rename(folder / path.name)
            _log.info(f"Moved the older {self.path.name} to {folder}")

    def _write(self) -> None:
        nodes = {
            name: {"inputs": [[[first]]], "outputs": [[[x]] for x in others]}
            for name, (first, *others) in self._peaks.items()
        }
        rank = self._config.placement.rank
        content = {"GlobalRank": None, "LocalRank": rank, "Mode": "DynamicRange", "Nodes": nodes}
        write_atomically(self.path, json.dumps(content))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DeviceError(
                f"Cannot write the measurements to {self.path}: {error.strerror}. "
                "Choose another dump_stats_path."
            ) from error
