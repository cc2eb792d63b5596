"""The vendor's ops, within their limits. Anything else goes to plain torch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch_npu
from torch import Tensor

from bedplate.plugin import (
    Activation,
    AttentionSpec,
    Batch,
    Cache,
    Config,
    Ops,
    PortableWeight,
    Step,
    Weight,
    WeightSpec,
)
from bedplate_ascend.errors import explaining_memory
from bedplate_npu310p import int8
from bedplate_npu310p.attention import attend, build_metadata
from bedplate_npu310p.blocks import attention_specs, kernel_block_size
from bedplate_npu310p.device import Npu310pDevice
from bedplate_npu310p.formats import NZ

_ROTARY_HEAD_SIZES = (64, 128)
_SWIGLU_MULTIPLE = 32


class Npu310pOps(Ops):
    def __init__(self, fallback: Ops, config: Config, device: Npu310pDevice) -> None:
        super().__init__(fallback)
        self._config = config
        self._device = device
        self._kernel_block_size = kernel_block_size(config)
        self._windows = {s.sliding_window for s in attention_specs(config) if s.sliding_window}

    def describe(self) -> Mapping[str, str]:
        linear = "W8A8" if self._config.settings.quantization else "float16"
        return {
            "kernels": f"ATB attention, the vendor's norm, SwiGLU and rotary; {linear} linears",
            "kernel blocks": f"{self._kernel_block_size} tokens",
        }

    def pack(self, spec: WeightSpec, tensor: Tensor) -> Any:
        with explaining_memory(f"for the weight {spec.name}", "Use int8, or a smaller model."):
            if self._quantises(spec):
                return int8.quantise(tensor, self._device.torch_device)
            packed = self.fallback.pack(spec, tensor)
            # A tied head is also looked up by row, which wants the plain format.
            is_own_head = spec.role == "head" and not self._config.model.tied_embeddings
            if (spec.role == "linear" or is_own_head) and 1 not in spec.shape:
                return torch_npu.npu_format_cast(packed, NZ)
            return packed

    def unpack(self, weight: Weight) -> Tensor:
        if isinstance(weight.data, int8.Int8Weight):
            return int8.dequantise(weight.data)
        return self.fallback.unpack(weight)

    def export(self, weight: Weight) -> PortableWeight | None:
        return int8.export(weight.data) if isinstance(weight.data, int8.Int8Weight) else None

    def adopt(self, spec: WeightSpec, portable: PortableWeight) -> int8.Int8Weight | None:
        if not self._quantises(spec):
            return None
        with explaining_memory(f"for the weight {spec.name}", "Use a smaller model."):
            return int8.adopt(portable, spec.shape, self._device.torch_device)

    def prepare(self, step: Step, cache: Cache) -> Batch:
        torch_device = self._device.torch_device
        token_ids, positions, rows = (
            torch.tensor(values, dtype=torch.int32).to(torch_device)
            for values in (step.token_ids, step.positions(), step.rows)
        )
        metadata, model = None, self._config.model
        if model.has_blocks:
            metadata = build_metadata(
                step,
                torch_device,
                block_size=cache.block_size,
                kernel_block_size=self._kernel_block_size,
                fixed_masks=self._device.fixed_masks,
                windows=self._windows,
            )
        runs = (
            step.runs(lambda values: torch.tensor(values).to(torch_device))
            if model.needs_runs
            else ()
        )
        rope_rows = None
        if self._config.has_rope_rows:
            values = step.rope_rows or step.positions()
            rope_rows = torch.tensor(values, dtype=torch.int32).to(torch_device)
        return Batch(
            rope_rows=rope_rows,
            token_ids=token_ids,
            positions=positions,
            rows=rows,
            attention=metadata,
            runs=runs,
            adapters=self.prepare_adapters(step.token_adapters(), step.rows),
        )

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        if not isinstance(weight.data, int8.Int8Weight):
            return self.fallback.linear(x, weight, bias)
        product = int8.multiply(x, weight.data)
        return self.add_adapters(product if bias is None else product.add_(bias.data), x, weight)

    def rms_norm(self, x: Tensor, weight: Weight, eps: float) -> Tensor:
        if not len(x):
            return x
        runs = x.reshape(-1, weight.spec.shape[0])
        normed: Tensor = torch_npu.npu_rms_norm(runs, weight.data, eps)[0]
        return normed.reshape(x.shape)

    def rotary(self, x: Tensor, positions: Tensor, table: Weight, head_size: int) -> Tensor:
        # `_npu_rotary_embedding` takes more sizes, but keeps the first table that it sees for good.
        if head_size not in _ROTARY_HEAD_SIZES or table.spec.shape[1] != head_size:
            return self.fallback.rotary(x, positions, table, head_size)
        halves = table.data.index_select(0, positions).to(x.dtype)[None, :, None].chunk(2, dim=-1)
        cos, sin = (torch.cat([half, half], dim=-1) for half in halves)
        # It works in place, and wants a key as well.
        heads = x.reshape(1, len(x), -1, head_size).clone(memory_format=torch.contiguous_format)
        torch_npu.npu_apply_rotary_pos_emb(heads, torch.zeros_like(cos), cos, sin)
        return heads.view(len(x), -1)

    def gated_activation(self, x: Tensor, kind: Activation) -> Tensor:
        if kind != "silu" or x.shape[1] % _SWIGLU_MULTIPLE:
            return self.fallback.gated_activation(x, kind)
        gated: Tensor = torch_npu.npu_swiglu(x)
        return gated

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch: Batch,
        layer_cache: Any,
        spec: AttentionSpec,
    ) -> Tensor:
        return attend(query, key, value, batch.attention, layer_cache, spec)

    def _quantises(self, spec: WeightSpec) -> bool:
        is_wanted = self._config.settings.quantization is not None
        return is_wanted and spec.role == "linear" and spec.is_quantizable
