"""Experts on the card's fused op, which gives each only the tokens that chose it."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor

from bedplate.plugin import Activation, ExpertsSpec, Weight
from bedplate_hpu.fp8.recorder import Recorder
from bedplate_hpu.fp8.weights import Fp8Weight, dequantise, round_inputs


def mix_experts(
    x: Tensor,
    routing: Tensor,
    stacks: tuple[Weight, Weight],
    activation: Activation,
    spec: ExpertsSpec,
    recorder: Recorder | None,
) -> Tensor:
    shares, chosen = routing.topk(spec.top_k)
    arguments = {
        "expert_routing_table": chosen,
        "router_weights": shares,
        "permuted_weights": True,
        "activation": activation,
        "experts_min": 0,
        "experts_max": stacks[0].spec.shape[0] - 1,
    }
    first, second = stacks[0].data, stacks[1].data
    fused: Any = torch.ops.hpu.mixture_of_experts
    if isinstance(first, Fp8Weight) and isinstance(second, Fp8Weight) and not recorder:
        return cast(Tensor, fused(**arguments, **_in_fp8(x, first, second)))
    w12, w3 = (
        (dequantise(each).to(x.dtype) if isinstance(each, Fp8Weight) else each).unbind()
        for each in (first, second)
    )
    if recorder is None:
        return cast(Tensor, fused(hidden_states=x, w12=w12, w3=w3, **arguments))
    mixed, peaks = fused.fp8_measurement_fused_weights(
        hidden_states=x, w12=w12, w3=w3, measurement_mode=True, **arguments
    )
    recorder.observe(stacks[0].spec, x, mixed.abs().amax(), peaks)
    return cast(Tensor, mixed)


def _in_fp8(x: Tensor, gate_up: Fp8Weight, down: Fp8Weight) -> dict[str, Any]:
    inner = None if gate_up.input_scales is None else down.input_scales
    codes, scales = round_inputs(x, gate_up, is_static=inner is not None)
    static = {} if inner is None else {"d_scale_intermediate_hidden_states": inner.unbind()}
    return {
        "hidden_states": codes,
        "w12": gate_up.values.unbind(),
        "w3": down.values.unbind(),
        "d_scale_hidden_states": scales,
        "d_scale_w12": gate_up.scales.unbind(),
        "d_scale_w3": down.scales.unbind(),
        **static,
    }
