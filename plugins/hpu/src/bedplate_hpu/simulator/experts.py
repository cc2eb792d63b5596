"""`torch.ops.hpu.mixture_of_experts`, in its forms with the gate and up matrices fused."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bedplate_hpu.simulator.fp8 import FP8, decode, encode, largest_value
from bedplate_testing.simulation import active_device, define_kernel, require

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
}


def _plain(
    hidden_states: Tensor,
    expert_routing_table: Tensor,
    router_weights: Tensor,
    w12: Sequence[Tensor],
    w3: Sequence[Tensor],
    permuted_weights: bool,
    activation: str,
    experts_min: int,
    experts_max: int,
) -> Tensor:
    return _measuring(
        *(hidden_states, expert_routing_table, router_weights, w12, w3, permuted_weights),
        *(activation, experts_min, experts_max, False),
    )[0]


def _measuring(
    hidden_states: Tensor,
    expert_routing_table: Tensor,
    router_weights: Tensor,
    w12: Sequence[Tensor],
    w3: Sequence[Tensor],
    permuted_weights: bool,
    activation: str,
    experts_min: int,
    experts_max: int,
    measurement_mode: bool,
) -> tuple[Tensor, Tensor]:
    require(hidden_states.dtype == w12[0].dtype != FP8, "Tokens and weights need one float type.")
    mixture = _Mixture(expert_routing_table, router_weights, w12, w3, permuted_weights)
    return mixture.run(hidden_states.float(), activation, range(experts_min, experts_max + 1))


def _static(
    hidden_states: Tensor,
    expert_routing_table: Tensor,
    router_weights: Tensor,
    w12: Sequence[Tensor],
    w3: Sequence[Tensor],
    d_scale_hidden_states: Tensor,
    d_scale_intermediate_hidden_states: Sequence[Tensor],
    d_scale_w12: Sequence[Tensor],
    d_scale_w3: Sequence[Tensor],
    permuted_weights: bool,
    activation: str,
    experts_min: int,
    experts_max: int,
) -> Tensor:
    require(hidden_states.dtype == w12[0].dtype == w3[0].dtype == FP8, "These must all be FP8.")
    mixture = _Mixture(expert_routing_table, router_weights, w12, w3, permuted_weights)
    mixture.scales = d_scale_w12, d_scale_w3
    mixture.inner_scales = d_scale_intermediate_hidden_states
    tokens = decode(hidden_states) * d_scale_hidden_states
    return mixture.run(tokens, activation, range(experts_min, experts_max + 1))[0]


def _dynamic(
    hidden_states: Tensor,
    expert_routing_table: Tensor,
    router_weights: Tensor,
    w12: Sequence[Tensor],
    w3: Sequence[Tensor],
    d_scale_hidden_states: Tensor,
    d_scale_w12: Sequence[Tensor],
    d_scale_w3: Sequence[Tensor],
    permuted_weights: bool,
    activation: str,
    experts_min: int,
    experts_max: int,
) -> Tensor:
    routed = hidden_states, expert_routing_table, router_weights, w12, w3
    scales = d_scale_hidden_states, (), d_scale_w12, d_scale_w3
    return _static(*routed, *scales, permuted_weights, activation, experts_min, experts_max)


class _Mixture:
    """Runs each expert on the tokens that chose it."""

    def __init__(
        self,
        chosen: Tensor,
        shares: Tensor,
        w12: Sequence[Tensor],
        w3: Sequence[Tensor],
        is_permuted: bool,
    ) -> None:
        require(chosen.dtype == torch.int64, "expert_routing_table must be int64.")
        require(chosen.shape == shares.shape, "There must be a weight for each chosen expert.")
        self._chosen, self._shares = chosen, shares
        self._matrices, self._is_permuted = (w12, w3), is_permuted
        self.scales: tuple[Sequence[Tensor], ...] = ()
        self.inner_scales: Sequence[Tensor] = ()

    def run(self, tokens: Tensor, activation: str, experts: range) -> tuple[Tensor, Tensor]:
        """Return the weighted sums, and the peak that each expert's second matrix was given."""
        require(activation in _ACTIVATIONS, f"No activation {activation!r}.")
        require(len(experts) == len(self._matrices[0]), "experts_max counts the last expert too.")
        total, peaks = torch.zeros_like(tokens), torch.zeros(len(experts))
        for index, expert in enumerate(experts):
            rows, places = (self._chosen == expert).nonzero(as_tuple=True)
            if not len(rows):
                continue
            gate, up = self._multiply(tokens[rows], 0, index).chunk(2, dim=1)
            inner = _ACTIVATIONS[activation](gate) * up
            peaks[index] = inner.abs().max()
            if self.scales:
                own = inner.abs().amax(1, keepdim=True).clamp(min=1e-30) / largest_value()
                scale = self.inner_scales[index] if self.inner_scales else own
                inner = decode(encode(inner / scale)) * scale
            outputs = self._multiply(inner, 1, index)
            total.index_add_(0, rows, outputs * self._shares[rows, places, None])
        return total.to(self._shares.dtype), peaks

    def _multiply(self, x: Tensor, which: int, index: int) -> Tensor:
        stored = self._matrices[which][index]
        matrix = decode(stored) if self.scales else stored.float()
        product = x @ (matrix.T if self._is_permuted else matrix)
        if device := active_device():
            device.traffic.moved_bytes += stored.nbytes + 2 * (x.numel() + product.numel())
        return product * self.scales[which][index] if self.scales else product


def _predict(hidden_states: Tensor, chosen: Tensor, shares: Tensor, *others: Any) -> Tensor:
    return shares.new_empty(hidden_states.shape)


def _predict_measuring(*arguments: Any) -> tuple[Tensor, Tensor]:
    total = _predict(*arguments)
    return total, total.new_empty(len(arguments[3]), dtype=torch.float32)


def _define(overload: str, compute: Callable[..., Any], predict: Callable[..., Any]) -> None:
    name = f"mixture_of_experts.{overload}"
    define_kernel("hpu", compute, predict=predict, name=name, counts_bytes=True)


_define("fused_weights", _plain, _predict)
_define("fp8_measurement_fused_weights", _measuring, _predict_measuring)
_define("fp8_fused_weights", _static, _predict)
_define("fp8_fused_weights_dynamic", _dynamic, _predict)
