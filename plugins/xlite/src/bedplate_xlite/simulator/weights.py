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
from bedplate_ascend.simulator.formats import Format
from bedplate_ascend.simulator.operands import HALVES, Shape, expect
from bedplate_xlite.simulator.attributes import EXPERT_SIZES, NORMS, SIZES

_LARGEST_BLOCK = 128


@dataclass(frozen=True)
class Weights:
    config: SimpleNamespace
    """With this rank's vocabulary, MLP width and heads."""
    embed: Tensor
    norm: Tensor
    norm_bias: Tensor | None
    layers: Sequence[Mapping[str, Any]]
    """Each layer's weights, by attribute. Those of experts are lists."""


def raw_memory(
    name: str,
    tensor: Tensor,
    dtypes: torch.dtype | Sequence[torch.dtype],
    shape: Shape,
    *,
    checks_strides: bool,
    stored: Format = Format.ND,
) -> Tensor:
    """Return the memory from the tensor's first element on, as if the tensor were contiguous."""
    if not isinstance(tensor, Tensor):
        raise RuntimeError(f"{name} is not set.")
    expect(name, tensor, dtypes, shape, stored=stored, contiguous=checks_strides)
    strides = [math.prod(tensor.shape[axis + 1 :]) for axis in range(tensor.ndim)]
    memory = active_chip().simulated.host_view(tensor).as_strided(tensor.shape, strides)
    # The host view alone would not keep the memory counted against the chip.
    vars(memory)["owner"] = tensor.untyped_storage()
    return memory


def take_weights(
    config: SimpleNamespace, given: Mapping[str, Any], *, checks_strides: bool
) -> Weights:
    _check_config(config)
    taker = _Taker(_share_of_rank(config), given, checks_strides)
    config, hidden = taker.config, config.hidden_size
    embed = raw_memory(
        "embed", given["embed"], HALVES, (config.vocab_size, hidden), checks_strides=checks_strides
    )
    taker.take("head", given["head"], config.vocab_size, hidden)
    for name, shape in _vector_shapes(config).items():
        taker.take_each(name, shape, is_optional=name.endswith("norm_bias"))
    for name, shape in _matrix_shapes(config).items():
        taker.take_matrices(name, *shape)
    taker.take_experts()
    bias = given["norm_bias"]
    norm_bias = None if bias is None else taker.take("norm_bias", bias, hidden)
    return Weights(
        config, embed, taker.take("norm", given["norm"], hidden), norm_bias, taker.layers
    )


class _Taker:
    """Checks the lists of weights, and deals them out to the layers."""

    def __init__(
        self, config: SimpleNamespace, given: Mapping[str, Any], checks_strides: bool
    ) -> None:
        self.config = config
        self.layers: list[dict[str, Any]] = [{} for _ in range(config.n_layers)]
        self._given, self._checks_strides = given, checks_strides

    def take(
        self, name: str, tensor: Tensor, *shape: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        is_nz = dtype == torch.int8 and self.config.quant_attn_weight_nz
        return raw_memory(
            name,
            tensor,
            dtype or self._given["embed"].dtype,
            shape,
            checks_strides=self._checks_strides,
            stored=Format.FRACTAL_NZ if is_nz else Format.ND,
        )

    def take_each(self, name: str, shape: tuple[int, ...], *, is_optional: bool) -> None:
        tensors = self._list(name, len(self.layers), is_optional=is_optional)
        for layer, tensor in zip(self.layers, tensors, strict=False):
            layer[name] = self.take(name, tensor, *shape)

    def take_matrices(self, name: str, outputs: int, inputs: int) -> None:
        """A matrix's method follows from what it has. A tensor with no memory is not had."""
        config = self.config
        count = config.n_dense_layers if name.startswith("mlp") else config.n_layers
        parts = {
            "deq_scale": (2 * outputs, torch.float32),
            "input_scale": (inputs, torch.bfloat16),
            "input_offset": (inputs, torch.bfloat16),
            "quant_bias": (outputs, torch.int32),
        }
        lists = {part: self._list(f"{name}_{part}", count, is_optional=True) for part in parts}
        if name in ("attn_out", "mlp_down") and config.rank % config.def_tp_size:
            lists["quant_bias"] = []
        for index, tensor in enumerate(self._list(name, count)):
            layer = self.layers[index]
            if tensor.dtype != torch.int8:
                layer[name] = self.take(name, tensor, outputs, inputs)
                continue
            if not lists["deq_scale"]:
                raise ValueError(f"{name}: dequant scale parameters are required when quantized")
            if config.quant_attn_weight_transpose:
                layer[name] = self.take(name, tensor, inputs, outputs, dtype=torch.int8).T
            else:
                layer[name] = self.take(name, tensor, outputs, inputs, dtype=torch.int8)
            for part, (size, dtype) in parts.items():
                if lists[part] and lists[part][index].numel():
                    full = f"{name}_{part}"
                    layer[full] = self.take(full, lists[part][index], size, dtype=dtype)

    def take_experts(self) -> None:
        config, sparse = self.config, self.layers[self.config.n_dense_layers :]
        count, hidden = config.n_routed_experts // config.moe_ep_size, config.hidden_size
        for layer, gate in zip(sparse, self._list("gate", len(sparse)), strict=True):
            layer["gate"] = self.take("gate", gate, config.n_routed_experts, hidden)
        width = config.moe_intermediate_size // config.moe_tp_size
        for name, shape in {"re_up_gate": (2 * width, hidden), "re_down": (hidden, width)}.items():
            tensors = [self.take(name, x, *shape) for x in self._list(name, len(sparse) * count)]
            for index, layer in enumerate(sparse):
                layer[name] = tensors[index * count : (index + 1) * count]

    def _list(self, name: str, count: int, *, is_optional: bool = False) -> Sequence[Tensor]:
        tensors: Sequence[Tensor] = self._given[name]
        if len(tensors) != count and (tensors or not is_optional):
            raise ValueError(
                f"Mismatched number of layers: {name} has {len(tensors)}, not {count}."
            )
        return tensors


def _check_config(config: SimpleNamespace) -> None:
    has_experts = config.n_dense_layers < config.n_layers
    sizes = (*SIZES, *EXPERT_SIZES) if has_experts else SIZES
    if unset := [name for name in sizes if not getattr(config, name)]:
        raise ValueError(f"{', '.join(unset)} must be set.")
    if config.weight_nz or config.experts_weight_transpose or config.n_shared_experts:
        raise NotImplementedError("The stand-in Xlite has plain floats, and no shared experts.")
    if config.n_routed_experts % config.moe_ep_size:
        raise ValueError("num of routed experts must be divisible by moe expert parallel size")
    # Every rank's result is added, so the experts must be shared out among just these.
    ranks = config.def_tp_size * config.def_dp_size
    if has_experts and config.moe_tp_size * config.moe_ep_size != ranks:
        raise ValueError("moe_tp_size × moe_ep_size must be the number of ranks.")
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


def _vector_shapes(config: SimpleNamespace) -> dict[str, tuple[int, ...]]:
    """A weight whose flag is off is ignored, even if it was given."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name in NORMS if config.qk_norm else NORMS[:2]:
        size = config.head_dim if name.startswith("mha") else config.hidden_size
        shapes[name] = shapes[f"{name}_bias"] = (size,)
    if config.qkv_bias:
        shapes["mha_qkv_bias"] = _matrix_shapes(config)["mha_qkv"][:1]
    return shapes


def _matrix_shapes(config: SimpleNamespace) -> dict[str, tuple[int, int]]:
    hidden, width, head = config.hidden_size, config.intermediate_size, config.head_dim
    return {
        "mha_qkv": ((config.n_heads + 2 * config.n_kv_heads) * head, hidden),
        "attn_out": (hidden, config.n_heads * head),
        "mlp_up_gate": (2 * width, hidden),
        "mlp_down": (hidden, width),
    }
