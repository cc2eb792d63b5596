"""A decoder's forward pass on host memory. Sums are float32, and each kernel rounds its result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from bedplate_ascend.simulator.attention_kernels import attend_to_cache, store
from bedplate_ascend.simulator.quantization import multiply_integers, quantize, quantize_tokens
from bedplate_testing.simulation import require
from bedplate_xlite.simulator.ranks import Links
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
    links: Links,
) -> Tensor:
    """`angles` has each token's cosines, then its sines. Return the final norm's output."""
    config = weights.config
    owners, rows = token_ids // config.vocab_size, token_ids % config.vocab_size
    x = links.sum(weights.embed[rows] * (owners == config.rank % config.def_tp_size)[:, None])
    for layer, cache in zip(weights.layers, caches, strict=True):
        normed = _norm(x, layer, "attn_norm", config)
        attended = _attend(normed, layer, config, angles, sequences, cache)
        x = x + links.sum(_linear(attended, layer, "attn_out"))
        normed = _norm(x, layer, "mlp_norm", config)
        if "gate" in layer:
            mixed = links.sum_replicas(_mix(links.join_replicas(normed), layer, config))
            x = x + links.sum(mixed[: len(x)])
        else:
            inner = _gated(_linear(normed, layer, "mlp_up_gate"))
            x = x + links.sum(_linear(inner, layer, "mlp_down"))
    return _norm(x, {"norm": weights.norm, "norm_bias": weights.norm_bias}, "norm", config)


def _mix(x: Tensor, layer: Mapping[str, Any], config: SimpleNamespace) -> Tensor:
    """Return the weighted outputs of those chosen experts that this rank has."""
    require(x.dtype == torch.bfloat16, "XliteOpSoftmaxTopK: FP16 scores are unsupported!")
    shares, chosen = _product(x, layer["gate"]).float().softmax(1).topk(config.n_act_experts)
    if config.norm_topk_prob:
        shares = shares / shares.sum(1, keepdim=True)
    group = config.rank // config.moe_tp_size if config.moe_ep_size > 1 else 0
    total = torch.zeros(x.shape)
    pairs = zip(layer["re_up_gate"], layer["re_down"], strict=True)
    for expert, (up_gate, down) in enumerate(pairs, start=group * len(layer["re_down"])):
        rows, places = (chosen == expert).nonzero(as_tuple=True)
        outputs = _product(_gated(_product(x[rows], up_gate)), down)
        total.index_add_(0, rows, outputs * shares[rows, places, None])
    return total.to(x.dtype)


def _gated(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=1)
    return (gate * gate.sigmoid() * up).to(x.dtype)


def _attend(
    x: Tensor,
    layer: Mapping[str, Any],
    config: SimpleNamespace,
    angles: Tensor,
    sequences: Sequences,
    cache: Sequence[Tensor],
) -> Tensor:
    is_unbiased = config.version == "rc0" and layer["mha_qkv"].dtype == torch.int8
    bias = None if is_unbiased else layer.get("mha_qkv_bias")
    heads = _linear(x, layer, "mha_qkv", bias).view(len(x), -1, config.head_dim)
    query, key, value = torch.split(heads, [config.n_heads, *[config.n_kv_heads] * 2], dim=1)
    if config.qk_norm:
        query = _norm(query, layer, "mha_q_norm", config)
        key = _norm(key, layer, "mha_k_norm", config)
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


def _linear(x: Tensor, layer: Mapping[str, Any], name: str, bias: Tensor | None = None) -> Tensor:
    weight = layer[name]
    if weight.dtype != torch.int8:
        return _product(x, weight, bias)
    require(x.dtype == torch.bfloat16, "XliteOpQuant: FP16 is unsupported!")
    scale, reciprocal, offset, sums_bias = (
        layer.get(f"{name}_{part}")
        for part in ("deq_scale", "input_scale", "input_offset", "quant_bias")
    )
    if scale is None or (reciprocal is None) != (offset is None):
        raise ValueError(f"{name} gets invalid matmul weights")
    integers, token_scales = torch.empty(x.shape, dtype=torch.int8), torch.ones(len(x))
    if reciprocal is None:
        quantize_tokens(x, integers, token_scales)
    else:
        quantize(x, reciprocal, offset, integers)
    # The matrix unit reads only a scale's upper 19 bits, and gives float16.
    coarse = (scale[::2].contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)
    product = torch.empty(len(x), len(weight), dtype=torch.float16)
    multiply_integers(integers, weight.T, coarse, None, sums_bias, product)
    scaled = product * token_scales[:, None]
    return (scaled if bias is None else scaled + bias).to(x.dtype)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    sums = x.float() @ weight.float().T
    return (sums if bias is None else sums + bias).to(x.dtype)


def _norm(x: Tensor, layer: Mapping[str, Any], name: str, config: SimpleNamespace) -> Tensor:
    root_mean_square = (x.float().square().mean(-1, keepdim=True) + config.norm_eps).sqrt()
    normed: Tensor = x / root_mean_square * layer[name]
    bias = layer.get(f"{name}_bias")
    return (normed if bias is None else normed + bias).to(x.dtype)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    first, second = heads.float().chunk(2, dim=-1)
    cos, sin = angles[:, None].chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)
