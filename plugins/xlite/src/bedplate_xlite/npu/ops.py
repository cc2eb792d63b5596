"""The ops of `npu`: the reference's, and the vendor's products for a W8A8 checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bedplate.plugin import Config, Ops, PortableWeight, Weight, WeightSpec
from bedplate_ascend import w8a8
from bedplate_ascend.errors import explaining_memory
from bedplate_ascend.products import ChipMatrix, upload_matrix


class NpuOps(Ops):
    def __init__(self, fallback: Ops, config: Config, torch_device: str) -> None:
        super().__init__(fallback)
        self._config, self._torch_device = config, torch_device
        self._has_w8a8 = False

    def describe(self) -> Mapping[str, str]:
        kernels = {"kernels": "the vendor's W8A8 linears; otherwise plain torch"}
        return kernels if self._has_w8a8 else self.fallback.describe()

    def pack(self, spec: WeightSpec, tensor: Tensor) -> Any:
        with explaining_memory(f"for the weight {spec.name}", "Use a smaller model."):
            return self.fallback.pack(spec, tensor)

    def adopt(self, spec: WeightSpec, portable: PortableWeight) -> ChipMatrix | None:
        dtype, rank = getattr(torch, self._config.dtype), self._config.placement.tensor_rank
        if spec.role != "linear" or dtype == torch.float32:
            return None
        if (matrix := w8a8.read_matrix(spec, portable, rank)) is None:
            return None
        self._has_w8a8 = True
        with explaining_memory(f"for the weight {spec.name}", "Use a smaller model."):
            return upload_matrix(matrix, dtype, self._torch_device, is_for_310p=False)

    def unpack(self, weight: Weight) -> Tensor:
        if isinstance(weight.data, ChipMatrix):
            return weight.data.download().dequantise()
        return self.fallback.unpack(weight)

    def export(self, weight: Weight) -> PortableWeight | None:
        return weight.data.download().export() if isinstance(weight.data, ChipMatrix) else None

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        if not isinstance(weight.data, ChipMatrix):
            return self.fallback.linear(x, weight, bias)
        return self.add_adapters(weight.data.multiply(x, bias.data if bias else None), x, weight)
