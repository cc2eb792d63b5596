"""A decoder's forward pass on host memory. Sums are float32, and each kernel rounds its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from bedplate_ascend.simulator.attention_kernels import attend_to_cache, store
from bedplate_xlite.simulator.weights import Weights


@dataclass(frozen=True)
class Sequences:
    lengths: list[int]
    context_lens: Tensor
    block_table: Tensor
    slots: Tensor


def run_forward_pass(
    weights: Weights,
    token_ids: Tensor,
    angles: Tensor,
    sequences: Sequences,
    caches: Sequence[Sequence[Tensor]],
    add_up: Callable[[Tensor], Tensor],
) -> Tensor:
    """`angles` has each token's cosines, then its sines. Return the final norm's output."""
    config = weights.config
    owners, rows = token_ids // config.vocab_size, token_ids % config.vocab_size
    x = add_up(weights.embed[rows] * (owners == config.rank % config.def_tp_size)[:, None])
    for layer, cache in zip(weights.layers, caches, strict=True):
        normed = _norm(x, layer["attn_norm"], config.norm_eps)
        attended = _attend(normed, layer, config, angles, sequences, cache)
        x = x + add_up(_product(attended, layer["attn_out"]))
        normed = _norm(x, layer["mlp_norm"], config.norm_eps)
        gate, up = _product(normed, layer["mlp_up_gate"]).float().chunk(2, dim=1)
        x = x + add_up(_product((gate * gate.sigmoid() * up).to(x.dtype), layer["mlp_down"]))
    return _norm(x, weights.norm, config.norm_eps)


def _attend(
    x: Tensor,
    layer: Mapping[str, Tensor],
    config: SimpleNamespace,
    angles: Tensor,
    sequences: Sequences,
    cache: Sequence[Tensor],
) -> Tensor:
    heads = _product(x, layer["mha_qkv"], layer.get("mha_qkv_bias")).view(
        len(x), -1, config.head_dim
    )
    query, key, value = torch.split(heads, [config.n_heads, *[config.n_kv_heads] * 2], dim=1)
    if config.qk_norm:
        query = _norm(query, layer["mha_q_norm"], config.norm_eps)
        key = _norm(key, layer["mha_k_norm"], config.norm_eps)
    keys, values = cache
    store(_rotate(key, angles), value, keys, values, sequences.slots, tiled=False)
    out = query.new_empty(query.shape)
    attend_to_cache(
        _rotate(query, angles),
        keys,
        values,
        tiled=False,
        block_table=sequences.block_table,
        context_lens=sequences.context_lens,
        mask=None,
        is_fixed_mask=False,
        lengths=sequences.lengths,
        scale=config.softmax_scale,
        out=out,
    )
    return out.flatten(1)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    sums = x.float() @ weight.float().T
    return (sums if bias is None else sums + bias).to(x.dtype)


def _norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    root_mean_square = (x.float().square().mean(-1, keepdim=True) + epsilon).sqrt()
    return (x / root_mean_square * weight).to(x.dtype)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    first, second = heads.float().chunk(2, dim=-1)
    cos, sin = angles[:, None].chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)
