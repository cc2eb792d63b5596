"""The vendor's ops, within their limits. Anything else goes to plain torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch_npu
from torch import Tensor

from bedplate.plugin import (
    Activation,
    AttentionSpec,
    Batch,
    Cache,
    Config,
    ExpertsSpec,
    Ops,
    PortableWeight,
    Step,
    UnsupportedError,
    Weight,
    WeightSpec,
)
from bedplate_ascend import w8a8
from bedplate_ascend.errors import explaining_memory
from bedplate_ascend.formats import NZ
from bedplate_ascend.products import ChipMatrix, upload_matrix
from bedplate_npu310p import compressed, int8, rotary
from bedplate_npu310p.attention import attend, build_metadata
from bedplate_npu310p.blocks import attention_specs, kernel_block_size
from bedplate_npu310p.device import Npu310pDevice
from bedplate_npu310p.experts import in_floats, mix_experts

_SWIGLU_MULTIPLE = 32
_STACKS_OF_EXPERTS = (".experts_gate_up", ".experts_down", ".shared_gate_up", ".shared_down")


class _TiedHead(NamedTuple):
    """Looking up rows wants the plain format, and a product NZ."""

    plain: Tensor
    tiled: Tensor


class Npu310pOps(Ops):
    def __init__(self, fallback: Ops, config: Config, device: Npu310pDevice) -> None:
        super().__init__(fallback)
        self._config = config
        self._device = device
        self._kernel_block_size = kernel_block_size(config)
        self._windows = {s.sliding_window for s in attention_specs(config) if s.sliding_window}
        head_sizes = {spec.head_size for spec in attention_specs(config)}
        self._rotary_sizes = head_sizes.intersection(rotary.HEAD_SIZES)
        self._rotary_tables: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
        self._has_w8a8 = config.settings.quantization is not None

    def describe(self) -> Mapping[str, str]:
        linear = "W8A8" if self._has_w8a8 else "float16"
        return {
            "kernels": f"ATB attention, the vendor's norm, SwiGLU and rotary; {linear} linears",
            "kernel blocks": f"{self._kernel_block_size} tokens",
        }

    def pack(self, spec: WeightSpec, tensor: Tensor) -> Any:
        with explaining_memory(f"for the weight {spec.name}", "Use int8, or a smaller model."):
            if self._quantises(spec):
                return int8.quantise(tensor, self._device.torch_device)
            plain = self.fallback.pack(spec, tensor)
            if spec.role == "rotary_table" and spec.shape[1] in self._rotary_sizes:
                self._rotary_tables[spec.name] = plain
            if spec.role not in ("linear", "head") or 1 in spec.shape:
                return plain
            tiled = torch_npu.npu_format_cast(plain, NZ)
            is_tied = spec.role == "head" and self._config.model.tied_embeddings
            return _TiedHead(plain, tiled) if is_tied else tiled

    def unpack(self, weight: Weight) -> Tensor:
        match weight.data:
            case int8.Int8Weight() as data:
                return int8.dequantise(data)
            case ChipMatrix() as data:
                return data.download().dequantise()
            case compressed.CompressedMatrix():
                raise UnsupportedError(
                    f"The weight {weight.spec.name} is compressed, and only the chip can decode "
                    "it. Use the checkpoint that it was made from."
                )
        return self.fallback.unpack(_by_rows(weight))

    def export(self, weight: Weight) -> PortableWeight | None:
        match weight.data:
            case int8.Int8Weight() as data:
                return int8.export(data)
            case ChipMatrix() as data:
                return data.download().export()
            case compressed.CompressedMatrix() as data:
                return data.export()
        return None

    def adopt(self, spec: WeightSpec, portable: PortableWeight) -> Any | None:
        with explaining_memory(f"for the weight {spec.name}", "Use a smaller model."):
            adopted = self._adopt(spec, portable)
        self._has_w8a8 |= adopted is not None
        return adopted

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
        if metadata:
            at = positions if rope_rows is None else rope_rows
            tables = sorted(self._rotary_tables.items())
            angles = tuple((name, rotary.look_up(table, at)) for name, table in tables)
            metadata = metadata._replace(angles=angles)
        return Batch(
            rope_rows=rope_rows,
            token_ids=token_ids,
            positions=positions,
            rows=rows,
            attention=metadata,
            runs=runs,
            adapters=self.prepare_adapters(step.token_adapters(), step.rows),
        )

    def embed(self, ids: Tensor, table: Weight) -> Tensor:
        return self.fallback.embed(ids, _by_rows(table))

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        match weight.data:
            case int8.Int8Weight() as data:
                product = int8.multiply(x, data)
                product = product if bias is None else product.add_(bias.data)
            case ChipMatrix() as data:
                product = data.multiply(x, bias.data if bias else None)
            case compressed.CompressedMatrix() as data:
                product = data.multiply(x)
            case _:
                return self.fallback.linear(x, weight, bias)
        return self.add_adapters(product, x, weight)

    def logits(self, x: Tensor, head: Weight) -> Tensor:
        is_tied = isinstance(head.data, _TiedHead)
        return self.fallback.logits(x, replace(head, data=head.data.tiled) if is_tied else head)

    def experts(
        self,
        x: Tensor,
        routing: Tensor,
        gate_up: Weight,
        down: Weight,
        activation: Activation,
        spec: ExpertsSpec,
    ) -> Tensor:
        if isinstance(gate_up.data, ChipMatrix) and isinstance(down.data, ChipMatrix):
            gating = partial(self.gated_activation, kind=activation)
            return mix_experts(x, routing, gate_up.data, down.data, gating, spec.top_k)
        gate_up, down = (
            replace(stack, data=in_floats(stack.data))
            if isinstance(stack.data, ChipMatrix)
            else stack
            for stack in (gate_up, down)
        )
        return self.fallback.experts(x, routing, gate_up, down, activation, spec)

    def rms_norm(self, x: Tensor, weight: Weight, eps: float) -> Tensor:
        if not len(x):
            return x
        runs = x.reshape(-1, weight.spec.shape[0])
        normed: Tensor = torch_npu.npu_rms_norm(runs, weight.data, eps)[0]
        return normed.reshape(x.shape)

    def rotary(self, x: Tensor, positions: Tensor, table: Weight, head_size: int) -> Tensor:
        if head_size not in rotary.HEAD_SIZES or table.spec.shape[1] != head_size:
            return self.fallback.rotary(x, positions, table, head_size)
        return rotary.rotate([x], rotary.look_up(table.data, positions))[0]

    def rotate_heads(
        self, parts: Sequence[Tensor], batch: Batch, table: Weight, head_size: int
    ) -> Sequence[Tensor]:
        angles = dict(batch.attention.angles if batch.attention else ()).get(table.spec.name)
        if angles is None or angles.shape[-1] != head_size or len(parts) > 2:
            return super().rotate_heads(parts, batch, table, head_size)
        return rotary.rotate(parts, angles)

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

    def _adopt(self, spec: WeightSpec, portable: PortableWeight) -> Any | None:
        device, rank = self._device.torch_device, self._config.placement.tensor_rank
        if portable.scheme == int8.SCHEME:
            return int8.adopt(portable, spec.shape, device) if self._quantises(spec) else None
        if spec.role != "linear" and not spec.name.endswith(_STACKS_OF_EXPERTS):
            return None
        if portable.scheme == compressed.SCHEME:
            return compressed.adopt(spec, portable, rank, device)
        if (matrix := w8a8.read_matrix(spec, portable, rank)) is None:
            return None
        if spec.role == "linear" and matrix.calibration is None:
            return int8.upload(matrix.values, matrix.scales, None, device)
        return upload_matrix(matrix, torch.float16, device, is_for_310p=True)

    def _quantises(self, spec: WeightSpec) -> bool:
        is_wanted = self._config.settings.quantization is not None
        return is_wanted and spec.role == "linear" and spec.is_quantizable


def _by_rows(weight: Weight) -> Weight:
    return replace(weight, data=weight.data.plain) if isinstance(weight.data, _TiedHead) else weight
