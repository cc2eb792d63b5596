"""Experts in dynamic W8A8, on the grouped product, which gives each only its own tokens."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch_npu
from torch import Tensor

from bedplate_ascend.formats import ND
from bedplate_ascend.products import ChipMatrix


def mix_experts(
    x: Tensor,
    routing: Tensor,
    gate_up: ChipMatrix,
    down: ChipMatrix,
    gating: Callable[[Tensor], Tensor],
    top_k: int,
) -> Tensor:
    shares, chosen = routing.topk(top_k)
    # The chip sorts only floats.
    order = chosen.flatten().float().argsort()
    experts = torch.arange(routing.shape[1], device=x.device)
    ends = (chosen.reshape(-1, 1) <= experts).sum(dim=0)

    def product(rows: Tensor, stack: ChipMatrix) -> Tensor:
        outputs: Tensor = torch_npu.npu_quant_grouped_matmul_dequant(
            x=rows,
            quantized_weight=stack.values,
            weight_scale=stack.scales,
            group_list=ends,
            quant_mode="pertoken",
        )
        return outputs

    outputs = product(gating(product(x.index_select(0, order // top_k), gate_up)), down)
    by_token = outputs.index_select(0, order.float().argsort()).view(len(x), top_k, -1)
    return (by_token * shares[:, :, None]).sum(dim=1)


def in_floats(stack: ChipMatrix) -> Tensor:
    values: Tensor = torch_npu.npu_format_cast(stack.values, ND)
    return (values * stack.scales[:, :, None]).half()
