"""The device's weights as the attributes of Xlite's `Model`. No matrix is copied."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from bedplate.plugin import Config, UnsupportedError, Weight
from bedplate_ascend.products import ChipMatrix
from bedplate_xlite.description import (
    EXPERTS,
    MATRICES,
    NORMS,
    W8A8_PARTS,
    no_place_for,
    xlite_ranks,
)


def has_w8a8(weights: Mapping[str, Weight]) -> bool:
    return any(isinstance(weight.data, ChipMatrix) for weight in weights.values())


def lend_weights(config: Config, weights: Mapping[str, Weight]) -> dict[str, Any]:
    """Return each attribute's value. Xlite keeps only the addresses, so hold on to them."""
    return dict(_Lender(config, weights).attributes())


class _Lender:
    def __init__(self, config: Config, weights: Mapping[str, Weight]) -> None:
        self._config, self._weights = config, weights
        self._dtype: torch.dtype = getattr(torch, config.dtype)

    def attributes(self) -> Iterator[tuple[str, Any]]:
        yield "embed", self._plain("embedding" if "embedding" in self._weights else "head")
        yield "head", self._plain("head")
        yield "norm", self._plain("final_norm")
        if "final_norm_bias" in self._weights:
            yield "norm_bias", self._plain("final_norm_bias")
        for ours, theirs in NORMS.items():
            if names := self._of_layers(ours):
                yield theirs, [*map(self._plain, names)]
            if self._of_layers(f"{ours}_bias"):
                yield f"{theirs}_bias", [*map(self._bias, names)]
        for ours, theirs in MATRICES.items():
            yield from self._matrices(ours, theirs)
        for ours, theirs in EXPERTS.items():
            if tensors := [*map(self._plain, self._of_layers(ours))]:
                is_router = ours == "router"
                yield theirs, tensors if is_router else [x for y in tensors for x in self._share(y)]

    def _matrices(self, ours: str, theirs: str) -> Iterator[tuple[str, list[Tensor]]]:
        names = self._of_layers(ours)
        quantised = [self._quantised(name) for name in names]
        pairs = list(zip(names, quantised, strict=True))
        for name, matrix in pairs:
            # Only a float QKV takes a bias: rc0 would drop that of a dynamic one, and say nothing.
            takes_bias = matrix.rounding if matrix else ours == "qkv"
            if f"{name}_bias" in self._weights and not takes_bias:
                raise no_place_for(f"{name}_bias")
        if names:
            yield theirs, [matrix.values if matrix else self._plain(name) for name, matrix in pairs]
        if ours == "qkv" and self._of_layers("qkv_bias"):
            yield "mha_qkv_bias", [*map(self._bias, names)]
        columns = zip(*map(_parts_of, quantised), strict=True)
        for part, tensors in zip(W8A8_PARTS, columns, strict=False):
            # A list is empty or complete, and a tensor without memory counts as unset.
            if given := [x for x in tensors if x is not None]:
                blank = given[0].new_empty(0)
                yield f"{theirs}_{part}", [blank if x is None else x for x in tensors]

    def _of_layers(self, kind: str) -> list[str]:
        names = (f"layers.{index}.{kind}" for index in range(len(self._config.model.layers)))
        return [name for name in names if name in self._weights]

    def _quantised(self, name: str) -> ChipMatrix | None:
        data = self._weights[name].data
        return data if isinstance(data, ChipMatrix) else None

    def _plain(self, name: str) -> Tensor:
        weight = self._weights[name]
        data, dtype = weight.data, torch.float32 if weight.spec.is_float32 else self._dtype
        if not (isinstance(data, Tensor) and data.is_contiguous() and data.dtype == dtype):
            raise UnsupportedError(
                f"Xlite reads plain {self._config.dtype} tensors, but the device packed {name} "
                "otherwise. Use device 'npu', or leave out the runner."
            )
        return data.to(self._dtype)

    def _bias(self, name: str) -> Tensor:
        """Return zeros if the weight has none, or has it in its `quant_bias`."""
        if f"{name}_bias" in self._weights and not self._quantised(name):
            return self._plain(f"{name}_bias")
        return self._plain("final_norm").new_zeros(self._weights[name].spec.shape[0])

    def _share(self, stack: Tensor) -> tuple[Tensor, ...]:
        """Return the experts that this replica runs for all of them."""
        ranks = xlite_ranks(self._config)
        return stack.chunk(ranks.moe_ep_size)[ranks.rank // ranks.moe_tp_size].unbind()


def _parts_of(matrix: ChipMatrix | None) -> tuple[Tensor | None, ...]:
    """Return a matrix's `W8A8_PARTS`."""
    if matrix is None:
        return None, None, None, None
    spaced = torch.stack([matrix.scales, torch.zeros_like(matrix.scales)], dim=1).flatten()
    return spaced, *(matrix.rounding or (None, None, None))
