"""The attributes of Xlite's objects. As in a C++ binding, values are copied in and out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from torch import Tensor


class AttnType(Enum):
    AttnMHA = 0


class Kind(NamedTuple):
    convert: Callable[[Any], Any]
    """Returns a copy, or raises TypeError."""
    default: Any


def _scalar(accepted: type | tuple[type, ...], default: Any) -> Kind:
    def convert(value: Any) -> Any:
        is_negative_count = accepted is int and isinstance(value, int) and value < 0
        if is_negative_count or not isinstance(value, accepted):
            raise TypeError(f"incompatible function arguments: {value!r}")
        return value

    return Kind(convert, default)


def _list_of(element: Kind) -> Kind:
    def convert(values: Any) -> list[Any]:
        if not isinstance(values, Sequence):
            raise TypeError(f"incompatible function arguments: {type(values)} is no sequence")
        return [element.convert(value) for value in values]

    return Kind(convert, ())


_COUNT = _scalar(int, 0)
_TENSOR = _scalar(Tensor, None)

PARALLEL_SIZES = ("def_tp_size", "def_dp_size", "moe_tp_size", "moe_ep_size")
SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "n_layers",
    "n_heads",
    "n_kv_heads",
    "head_dim",
    "rope_head_dim",
    "max_seq_len",
    "max_batch_size",
    "max_m",
    "block_size",
    *PARALLEL_SIZES,
)
EXPERT_SIZES = ("n_routed_experts", "n_act_experts", "moe_intermediate_size")
MATRICES = ("mha_qkv", "attn_out", "mlp_up_gate", "mlp_down")
QUANTISATION = ("deq_scale", "input_scale", "input_offset", "quant_bias")
NORMS = ("attn_norm", "mlp_norm", "mha_q_norm", "mha_k_norm")
_FLAGS = (
    *("qkv_bias", "qk_norm", "weight_nz", "norm_topk_prob", "experts_weight_transpose"),
    *("quant_attn_weight_transpose", "quant_attn_weight_nz"),
)
_LISTS = (
    *MATRICES,
    *(f"{matrix}_{part}" for matrix in MATRICES for part in QUANTISATION),
    *NORMS,
    *(f"{norm}_bias" for norm in NORMS),
    *("mha_qkv_bias", "gate", "re_up_gate", "re_down"),
)
CONFIG_ATTRIBUTES = {
    **dict.fromkeys((*SIZES, *EXPERT_SIZES, "n_dense_layers", "n_shared_experts"), _COUNT),
    **dict.fromkeys(("norm_eps", "rope_theta", "softmax_scale"), _scalar((int, float), 0.0)),
    **dict.fromkeys(_FLAGS, _scalar(bool, False)),
    "attn_type": _scalar(AttnType, AttnType.AttnMHA),
}
MODEL_ATTRIBUTES = {
    **dict.fromkeys(("embed", "head", "norm", "norm_bias"), _TENSOR),
    **dict.fromkeys(_LISTS, _list_of(_TENSOR)),
}
META_ATTRIBUTES = {
    **dict.fromkeys(("lens", "cached_lens"), _list_of(_COUNT)),
    "block_tables_cpu": _list_of(_list_of(_COUNT)),
    "positions": _TENSOR,
}


class Bound:
    """Without a `__dict__`, setting an attribute that the build does not have fails."""

    __slots__ = ("fields",)

    def __init__(self, attributes: Mapping[str, Kind]) -> None:
        self.fields: dict[str, Any] = {name: kind.default for name, kind in attributes.items()}
        """The C++ side's values."""


def bound_class(
    name: str, attributes: Mapping[str, Kind], methods: Mapping[str, Any], lacks: str | None
) -> type[Bound]:
    def initialise(self: Bound) -> None:
        Bound.__init__(self, attributes)

    members = {field: _property(field, kind) for field, kind in attributes.items()} | dict(methods)
    offered = {member: value for member, value in members.items() if member != lacks}
    return type(name, (Bound,), {"__slots__": (), "__init__": initialise, **offered})


def _property(field: str, kind: Kind) -> property:
    def read(self: Bound) -> Any:
        value = self.fields[field]
        return None if value is None else kind.convert(value)

    def write(self: Bound, value: Any) -> None:
        self.fields[field] = kind.convert(value)

    return property(read, write)
