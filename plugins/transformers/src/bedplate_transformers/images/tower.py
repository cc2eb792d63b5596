"""`Tower`: transformers' own vision modules, with their heavy parts on the device's ops."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from bedplate.plugin import (
    ModelError,
    Ops,
    Progress,
    QuantizedWeight,
    Weight,
    WeightRole,
    WeightSpec,
)
from bedplate.plugin.experimental import ImageEncoder, StoredTensor
from bedplate_transformers.experts import ACTIVATIONS
from bedplate_transformers.images.families import Family, Tile
from bedplate_transformers.images.modules import Activation, Linear, attend_on_ops
from bedplate_transformers.packed import Backend


class Tower(ImageEncoder):
    """The modules compute in float32. The language model is built too, but never given memory."""

    def __init__(
        self,
        family: Family,
        tensors: Mapping[str, StoredTensor],
        processor: Any,
        ops: Ops,
        buckets: Sequence[int],
    ) -> None:
        self._family, self._tensors, self._ops = family, tensors, ops
        self._sizes = family.sizes(buckets) if buckets else []
        self._packed: list[Weight] = []
        self._model: Any = None
        try:
            self._backend = self._find_backend()
            self._model = self._build()
        except BaseException:
            self.close()
            raise
        scale = processor.rescale_factor if processor.do_rescale else 1
        mean, spread = (
            (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        )
        self._scale, self._mean, self._spread = scale, torch.tensor(mean), torch.tensor(spread)

    def encode(self, pixels: Tile) -> Tensor:
        channels_last = torch.tensor(pixels.pixels).movedim(1, -1).float()
        normalised = ((channels_last * self._scale - self._mean) / self._spread).movedim(-1, 1)
        count = pixels.height * pixels.width
        size = next((each for each in self._sizes if each >= count), count)
        padded = torch.zeros(len(normalised) * size // count, *normalised.shape[1:])
        padded[: len(normalised)] = normalised
        with torch.no_grad():
            inputs = padded.to(self._backend.device)
            rows = self._family.encode(self._model, inputs, pixels, is_padded=bool(self._sizes))
            return torch.stack(rows).cpu()[:, :count].clone()

    def warm_up(self, progress: Progress) -> int:
        for done, size in enumerate(reversed(self._sizes), start=1):
            self.encode(self._family.blank(size))
            progress("Compiling the image encoder", done, len(self._sizes))
        return len(self._sizes)

    def close(self) -> None:
        packed, self._packed, self._model = self._packed, [], None
        for weight in packed:
            self._ops.drop(weight)
            weight.data = None

    def _find_backend(self) -> Backend:
        """The ops' activations have the type and the device of what `embed` returns."""
        table = self._pack("probe", "embedding", torch.ones(1, 16))
        device = getattr(table.data, "device", torch.device("cpu"))
        row = self._ops.embed(torch.zeros(1, dtype=torch.int64).to(device), table)
        return Backend(self._ops, row.dtype, row.device)

    def _build(self) -> Any:
        raw = copy.deepcopy(dict(self._family.fields.raw))
        config = transformers.AutoConfig.for_model(raw.pop("model_type"), **raw)
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(config, dtype=torch.float32)
        for part in self._family.tower_modules:
            for name, module in list(model.get_submodule(part).named_modules(prefix=part)):
                if isinstance(module, nn.Linear):
                    model.set_submodule(name, self._linear(name, module))
                elif kind := ACTIVATIONS.get(type(module).__name__):
                    model.set_submodule(name, Activation(self._backend, kind))
                else:
                    self._fill(model, name, module)
                    attend_on_ops(module, self._backend)
                if name.endswith(".embeddings"):  # It is transposed, which would slow every norm.
                    module.register_forward_hook(lambda module, inputs, rows: rows.contiguous())
        return model.eval()

    def _linear(self, name: str, module: nn.Linear) -> nn.Module:
        weight = self._pack(name, "linear", self._read(f"{name}.weight", module.weight))
        bias = None
        if module.bias is not None:
            bias = self._pack(name, "bias", self._read(f"{name}.bias", module.bias))
        return Linear(self._backend, weight, bias)

    def _fill(self, model: Any, name: str, module: nn.Module) -> None:
        """Give a module its own buffers, which transformers computes, and then its parameters."""
        device = self._backend.device
        if buffers := dict(module.named_buffers(recurse=False)):
            for key, buffer in buffers.items():
                setattr(module, key, torch.empty_like(buffer, device=device))
            _owner(model, name)._init_weights(module)
        for key, parameter in list(module.named_parameters(recurse=False)):
            values = self._read(f"{name}.{key}", parameter).to(device, torch.float32, copy=True)
            setattr(module, key, nn.Parameter(values, requires_grad=False))

    def _read(self, name: str, wanted: Tensor) -> Tensor:
        stored = self._tensors.get(name)
        if stored is None or stored.shape != tuple(wanted.shape):
            raise ModelError(
                f"The checkpoint's vision tower lacks a tensor {name!r} of {list(wanted.shape)}. "
                "Check that config.json and the weights belong to the same model."
            )
        values = stored.read()
        values = values.values() if isinstance(values, QuantizedWeight) else values
        return (values.mT if stored.is_transposed else values).reshape(wanted.shape)

    def _pack(self, name: str, role: WeightRole, values: Tensor) -> Weight:
        spec = WeightSpec(
            name=f"vision.{name}", role=role, shape=tuple(values.shape), is_quantizable=False
        )
        self._packed.append(Weight(spec=spec, data=self._ops.pack(spec, values)))
        return self._packed[-1]


def _owner(model: Any, name: str) -> Any:
    """Return the nearest model around a module, which knows how to initialise it."""
    while name and not isinstance(model.get_submodule(name), transformers.PreTrainedModel):
        name = name.rpartition(".")[0]
    return model.get_submodule(name)
