"""Calibration: one pass over some text, which rounds each matrix again when it gets there.

Each matrix thus sees the inputs that the calibrated layers before it really give, and only one is
ever in memory unrounded.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, count, islice
from typing import Any

import torch
from torch import Tensor

from bedplate.plugin import (
    Activation,
    ExpertsSpec,
    Model,
    Ops,
    PortableWeight,
    Progress,
    Step,
    UnsupportedError,
    Weight,
    WeightSpec,
)
from bedplate_cpu.cache import CpuCache
from bedplate_cpu.eager import CpuOps
from bedplate_cpu.formats import BITS
from bedplate_cpu.portable import join_members, portable_codes, read_input_scales
from bedplate_cpu.rounding import round_calibrated

_TASK = "Calibrating"


def calibrate(
    model: Model,
    texts: Sequence[Sequence[int]],
    read: Callable[[WeightSpec], Tensor],
    progress: Progress,
) -> dict[str, PortableWeight]:
    """Return the weights that calibration improves. The model's own stay as they are."""
    config, ops = model.config, model.ops
    if config.settings.quantization not in ("int4", "int6"):
        raise UnsupportedError("Calibration is for quantization int4 or int6. Set one of those.")
    if config.settings.pipeline_parallel_size > 1:
        raise UnsupportedError("Calibration needs the whole model. Leave out the pipeline's size.")
    if config.model.capture == "none" or not isinstance(ops, CpuOps):
        raise UnsupportedError(
            f"{config.model.architecture} runs code of its own between the kernels, so it cannot "
            "be calibrated. Save it without."
        )
    step, cache = _lay_out(model, texts)
    total = sum(_bits_of(weight) > 0 for weight in model.weights.values())
    shares_keys = any(
        getattr(layer, "kv_source", None) is not None for layer in config.model.layers
    )

    def before_rounding(done: int) -> None:
        progress(_TASK, done, total)
        if not shares_keys:  # No op reads what an earlier one cached.
            cache.discard_blocks(0)

    calibrating = _CalibratingOps(ops, read, before_rounding)
    try:
        model.with_ops(calibrating).forward(ops.prepare(step, cache), cache)
    finally:
        cache.close()
    return calibrating.rounded


def _lay_out(model: Model, texts: Sequence[Sequence[int]]) -> tuple[Step, CpuCache]:
    """Return one step of all the texts, and a cache that holds just them."""
    config, blocks = model.config, count()
    sizes = [-(-len(text) // config.settings.block_size) for text in texts]
    first, *others = (
        [list(islice(blocks, size)) for size in sizes] for _ in config.cache_groups or [None]
    )
    token_ids = list(chain(*texts))
    step = Step(
        token_ids=token_ids,
        query_lens=[len(text) for text in texts],
        cached_lens=[0] * len(texts),
        block_tables=first,
        group_tables=others,
        rows=range(len(token_ids)),
        state_slots=range(len(texts)),
    )
    return step, CpuCache(config, next(blocks), num_slots=len(texts))


class _CalibratingOps(Ops):
    def __init__(
        self,
        ops: CpuOps,
        read: Callable[[WeightSpec], Tensor],
        before_rounding: Callable[[int], None],
    ) -> None:
        super().__init__(ops)
        self.rounded: dict[str, PortableWeight] = {}
        self._read, self._before_rounding = read, before_rounding

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        return super().linear(x, self._round(weight, [x]), bias)

    def logits(self, x: Tensor, head: Weight) -> Tensor:
        return super().logits(x[:1], self._round(head, [x]))  # Nothing reads them.

    def stacked_linear(self, x: Tensor, stack: Weight) -> Tensor:
        return super().stacked_linear(x, self._round(stack, x.chunk(stack.spec.shape[0], dim=1)))

    def experts(
        self,
        x: Tensor,
        routing: Tensor,
        gate_up: Weight,
        down: Weight,
        activation: Activation,
        spec: ExpertsSpec,
    ) -> Tensor:
        inputs = [x[shares != 0] for shares in routing.T]
        pairs = zip(inputs, self._read(gate_up.spec), strict=True)
        inner = [self.gated_activation(rows @ each.float().T, activation) for rows, each in pairs]
        stacks = self._round(gate_up, inputs), self._round(down, inner)
        return super().experts(x, routing, *stacks, activation, spec)

    def _round(self, weight: Weight, inputs: Sequence[Tensor]) -> Weight:
        """Return the weight as calibrated on the inputs of each of its matrices."""
        spec = weight.spec
        if not (bits := _bits_of(weight)):
            return weight
        if spec.name not in self.rounded:
            self._before_rounding(len(self.rounded))
            originals, members = self._read(spec).reshape(-1, *spec.shape[-2:]), []
            for matrix, values, x in zip(weight.data.parts, originals, inputs, strict=True):
                if not (values.isfinite().all() and x.isfinite().all()):
                    raise UnsupportedError(
                        f"The weight {spec.name!r}, or its input, is not finite. "
                        "Check the checkpoint for damage."
                    )
                input_scales = read_input_scales(matrix, spec.shape[-1])
                # An expert that no token chose is rounded to the nearest levels.
                seen = x if len(x) else torch.zeros(1, x.shape[1], dtype=torch.float32)
                codes, scales = round_calibrated(values, input_scales, seen, bits)
                members.append(portable_codes(matrix.format, codes, scales, input_scales))
            self.rounded[spec.name] = join_members(spec, members)
        return Weight(spec=spec, data=self.adopt(spec, self.rounded[spec.name]))


def _bits_of(weight: Weight) -> int:
    """Return the bits of a weight that calibration can improve, or else 0."""
    parts: Any = getattr(weight.data, "parts", ())
    return BITS.get(parts[0].format, 0) if parts else 0
