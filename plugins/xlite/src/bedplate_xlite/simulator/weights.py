"""What `Model.init` keeps: a copy of the configuration, and where each weight lies."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from bedplate_ascend.simulator.chip import active_chip
from bedplate_ascend.simulator.operands import HALVES, Shape, expect
from bedplate_xlite.simulator.attributes import SIZES

_LARGEST_BLOCK = 128


@dataclass(frozen=True)
class Weights:
    config: SimpleNamespace
    """With this rank's vocabulary, MLP width and heads."""
    embed: Tensor
    norm: Tensor
    layers: Sequence[Mapping[str, Tensor]]
    """Each layer's weights, by attribute."""


def raw_memory(
    name: str,
    tensor: Tensor,
    dtypes: torch.dtype | Sequence[torch.dtype],
    shape: Shape,
    *,
    checks_strides: bool,
) -> Tensor:
    """Return the memory from the tensor's first element on, as if the tensor were contiguous."""
    if not isinstance(tensor, Tensor):
        raise RuntimeError(f"{name} is not set.")
    expect(name, tensor, dtypes, shape, contiguous=checks_strides)
    strides = [math.prod(tensor.shape[axis + 1 :]) for axis in range(tensor.ndim)]
    memory = active_chip().simulated.host_view(tensor).as_strided(tensor.shape, strides)
    # The host view alone would not keep the memory counted against the chip.
    vars(memory)["owner"] = tensor.untyped_storage()
    return memory


def take_weights(
    config: SimpleNamespace, given: Mapping[str, Any], *, checks_strides: bool
) -> Weights:
    _check_config(config)
    config = _share_of_rank(config)

    def take(name: str, tensor: Tensor, *shape: int) -> Tensor:
        dtypes = HALVES if name == "embed" else given["embed"].dtype
        return raw_memory(name, tensor, dtypes, shape, checks_strides=checks_strides)

    embed = take("embed", given["embed"], config.vocab_size, config.hidden_size)
    take("head", given["head"], config.vocab_size, config.hidden_size)
    layers: list[dict[str, Tensor]] = [{} for _ in range(config.n_layers)]
    for name, shape in _layer_shapes(config).items():
        if len(given[name]) != len(layers):
            raise ValueError(
                f"Mismatched number of layers: {name} has {len(given[name])}, not {len(layers)}."
            )
        for layer, tensor in zip(layers, given[name], strict=True):
            layer[name] = take(name, tensor, *shape)
    return Weights(config, embed, take("norm", given["norm"], config.hidden_size), layers)


def _check_config(config: SimpleNamespace) -> None:
    if unset := [name for name in SIZES if not getattr(config, name)]:
        raise ValueError(f"{', '.join(unset)} must be set.")
    is_plain = config.n_dense_layers == config.n_layers and not config.weight_nz
    if not is_plain or (config.moe_tp_size, config.moe_ep_size) != (1, 1):
        raise NotImplementedError("The stand-in Xlite runs dense, plain weights.")
    # The real one checks neither, and its kernels overrun their buffers.
    if config.head_dim not in (64, 128) or config.rope_head_dim != config.head_dim:
        raise ValueError("head_dim and rope_head_dim must both be 64, or both 128.")
    if config.block_size % 16 or config.block_size > _LARGEST_BLOCK:
        raise ValueError(f"block_size must be a multiple of 16 up to {_LARGEST_BLOCK}.")


def _share_of_rank(config: SimpleNamespace) -> SimpleNamespace:
    share, ranks = SimpleNamespace(**vars(config)), config.def_tp_size
    for name in ("vocab_size", "intermediate_size", "n_heads"):
        if getattr(config, name) % ranks:
            raise ValueError(f"def_tp_size must divide {name}.")
        setattr(share, name, getattr(config, name) // ranks)
    share.n_kv_heads = max(1, config.n_kv_heads // ranks)
    return share


def _layer_shapes(config: SimpleNamespace) -> dict[str, tuple[int, ...]]:
    """A weight whose flag is off is ignored, even if it was given."""
    hidden, width, head = config.hidden_size, config.intermediate_size, config.head_dim
    qkv = (config.n_heads + 2 * config.n_kv_heads) * head
    return {
        "attn_norm": (hidden,),
        "mha_qkv": (qkv, hidden),
        **({"mha_qkv_bias": (qkv,)} if config.qkv_bias else {}),
        **({"mha_q_norm": (head,), "mha_k_norm": (head,)} if config.qk_norm else {}),
        "attn_out": (hidden, config.n_heads * head),
        "mlp_norm": (hidden,),
        "mlp_up_gate": (2 * width, hidden),
        "mlp_down": (hidden, width),
    }
