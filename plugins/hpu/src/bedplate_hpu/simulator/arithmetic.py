"""What the fused kernels compute and refuse. Each is one torch op, so it is quick to trace."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

import torch
from torch import Tensor

from bedplate_testing.simulation import define_kernel, require

P = ParamSpec("P")

MASK_LIMIT_BYTES = 2**31


def fused(
    check: Callable[P, Tensor], compute: Callable[P, Tensor], name: str | None = None
) -> Callable[P, Tensor]:
    """Make an op. `check` returns an empty result; `compute` gets host views, and may use fp32."""

    @wraps(compute)
    def on_device(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        return check(*args, **kwargs).copy_(compute(*args, **kwargs))

    return define_kernel("hpu", on_device, predict=check, name=name)


def _check_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    softmax_mode: str,
    lengths: Tensor | None,
    padding: str,
) -> Tensor:
    require(q.ndim == k.ndim == v.ndim == 4, "FusedSDPA takes (batch, heads, seq, dim) tensors.")
    require(q.dtype == k.dtype == v.dtype, "FusedSDPA needs q, k and v in one dtype.")
    batch, heads, queries, size = q.shape
    require(
        k.shape[:3] == v.shape[:3]
        and (k.shape[0], k.shape[3]) == (batch, size)
        and heads % k.shape[1] == 0,
        "The shapes of FusedSDPA's q, k and v do not match.",
    )
    modes = ("none", "fast", "fp32") if q.dtype == torch.bfloat16 else ("none", "fast")
    require(softmax_mode.lower() in modes, f"No softmax mode {softmax_mode!r} for {q.dtype}.")
    require(padding.lower() in ("left", "right"), f"No padding type {padding!r}.")
    if mask is not None:
        full = (batch, heads, queries, k.shape[2])
        require(not is_causal, "FusedSDPA takes a mask or is_causal, not both.")
        require(
            mask.ndim == 4 and all(n in (1, m) for n, m in zip(mask.shape, full, strict=True)),
            "FusedSDPA's mask must be 4-D and broadcast to (batch, heads, queries, keys).",
        )
        require(
            mask.dtype == torch.bool or mask.is_floating_point(),
            "FusedSDPA's mask must be additive or bool.",
        )
    if lengths is not None:
        require(is_causal, "valid_seq_len needs is_causal and no mask.")
        require(lengths.shape == (batch,), "valid_seq_len must hold one length per sequence.")
    return q.new_empty(batch, heads, queries, v.shape[3])


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    softmax_mode: str,
    lengths: Tensor | None,
    padding: str,
) -> Tensor:
    """A row with nothing to attend to is NaN, and so is one with NaN in a masked value."""
    if mask is not None and q.shape[2] * k.shape[2] * q.itemsize >= MASK_LIMIT_BYTES:
        return torch.full((), torch.nan)
    k, v = (kv.float().repeat_interleave(q.shape[1] // kv.shape[1], dim=1) for kv in (k, v))
    scores = q.float() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    queries, keys = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    if is_causal:
        # Top-left: the first query sees the first key only, however many keys there are.
        mask = keys <= queries
    if lengths is not None:
        lengths = lengths[:, None, None, None]
        first_valid = 0 if padding.lower() == "right" else k.shape[2] - lengths
        is_valid = (keys >= first_valid) & (keys < first_valid + lengths)
        # A padded query sees itself, so that its result is finite, though meaningless.
        mask = (keys <= queries) & (is_valid | (keys == queries))
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(dim=-1) @ v


def _check_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    require(x.ndim == 3, "FusedRMSNorm takes 3-D input.")
    require(weight.shape == x.shape[2:], "FusedRMSNorm's weight must span the last axis.")
    return x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, weight.dtype))


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * weight / ((x * x).mean(dim=-1, keepdim=True) + eps).sqrt()


def _check_rotary(x: Tensor, cos: Tensor, sin: Tensor, mode: int) -> Tensor:
    require(
        x.ndim == 3 and x.shape[2] % 2 == 0 and cos.shape == sin.shape == x[:, :1].shape,
        "apply_rotary_pos_emb takes x as (tokens, heads, dim), cos and sin as (tokens, 1, dim).",
    )
    any_float32 = torch.float32 in (x.dtype, cos.dtype, sin.dtype)
    return x.new_empty(x.shape, dtype=torch.float32 if any_float32 else x.dtype)


def _rotary(x: Tensor, cos: Tensor, sin: Tensor, mode: int) -> Tensor:
    x = x.float()
    split, axis = ((-1, 2), -1) if mode else ((2, -1), -2)
    first, second = torch.unflatten(x, -1, split).unbind(axis)
    return x * cos + torch.stack([-second, first], dim=axis).flatten(-2) * sin


attention = fused(_check_attention, _attention)
rms_norm = fused(_check_rms_norm, _rms_norm)
rotary = fused(_check_rotary, _rotary)
