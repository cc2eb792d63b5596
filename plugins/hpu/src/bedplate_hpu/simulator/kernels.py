"""The fused kernels of `habana_frameworks.torch.hpex`, as their callers see them."""

from __future__ import annotations

from enum import Enum

import torch
from torch import Tensor

from bedplate_hpu.simulator.arithmetic import attention, rms_norm, rotary


class RotaryPosEmbeddingMode(Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


class FusedSDPA:
    @staticmethod
    def apply(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        softmax_mode: str = "None",
        recompute_mode: bool | None = None,
        valid_seq_len: Tensor | None = None,
        seq_padding_type: str = "left",
        /,
    ) -> Tensor:
        if dropout_p:
            raise NotImplementedError("The stand-in FusedSDPA has no dropout.")
        if recompute_mode is None:
            # The real one asks the bridge's C++ for the default, where dynamo cannot follow.
            torch._dynamo.graph_break()
        return attention(
            q, k, v, attn_mask, is_causal, scale, softmax_mode, valid_seq_len, seq_padding_type
        )


class FusedRMSNorm:
    @staticmethod
    def apply(x: Tensor, weight: Tensor, eps: float, /) -> Tensor:
        return rms_norm(x, weight, eps)


def apply_rotary_pos_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    offset: int = 0,
    mode: RotaryPosEmbeddingMode = RotaryPosEmbeddingMode.BLOCKWISE,
    /,
) -> Tensor:
    if position_ids is not None or offset:
        raise NotImplementedError("The stand-in takes cos and sin already gathered by position.")
    return rotary(x, cos, sin, mode.value)
