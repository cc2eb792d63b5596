"""Every op that takes no batch, called by itself and held against the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from random import Random
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from bedplate.plugin import Activation, ExpertsSpec, Ops, Step, UnsupportedError
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.operands import Operands, Pair
from bedplate_testing.kit.spy import Parts
from bedplate_testing.kit.tolerance import require_close, require_unbiased, to_host, tolerance_for
from bedplate_testing.kit.verdict import CheckError, expecting


class _Sizes(NamedTuple):
    heads: int
    head_size: int
    outputs: int
    is_awkward: bool
    """A device may refuse it with `UnsupportedError`."""


_SIZES = (_Sizes(2, 64, 256, False), _Sizes(3, 22, 37, True), _Sizes(5, 104, 131, True))
_TOKEN_COUNTS = (1, 7, 67)
# In the others, rounding one shared factor, or an approximation, may fairly move every value.
_AVERAGING_OPS = ("linear", "stacked_linear", "logits", "add", "rotary", "rms_norm")
_ROUTINGS = (
    ExpertsSpec(num_experts=5, top_k=2, intermediate_size=32),
    ExpertsSpec(
        num_experts=12,
        top_k=3,
        intermediate_size=21,
        scoring="sigmoid",
        normalises=True,
        scale=2.5,
        num_groups=4,
        top_groups=2,
        group_top_k=2,
    ),
)

# An op's name, what sets this call apart, and a function that makes its arguments.
_Case = tuple[str, str, Callable[[], tuple[Any, ...]]]


def check_ops(lab: Lab) -> None:
    if not lab.has_ops:
        lab.notes.append("Not tried: a whole-model runtime has no single ops")
        return
    for dtype in lab.capabilities.dtypes:
        rig = lab.start(dtype=dtype, enforce_eager=True, warm_up=False, runner=())
        refused = rig.call(partial(_try_every_op, reference=lab.oracle().ops))
        lab.notes += [f"{op} refuses an awkward shape: {why}" for op, why in refused.items()]
    lab.notes.append(f"In {', '.join(lab.capabilities.dtypes)}")


def _try_every_op(parts: Parts, reference: Ops) -> dict[str, str]:
    operands, refused = Operands(parts, reference), {}
    for sizes, wanted_count in product(_SIZES, _TOKEN_COUNTS):
        count = min(wanted_count, parts.config.settings.max_num_batched_tokens)
        for op, detail, make_arguments in _cases(operands, sizes, count):
            shape = [count, sizes.heads * sizes.head_size]
            call = f"In {parts.config.dtype}, {op} of {shape} {detail}".rstrip()
            with expecting(f"{call} runs.", f"Ops.{op}"):
                try:
                    _compare(operands, op, make_arguments(), call)
                except UnsupportedError as refusal:
                    if not sizes.is_awkward:
                        raise
                    refused[op] = str(refusal)
    return refused


def _cases(operands: Operands, sizes: _Sizes, count: int) -> Iterator[_Case]:
    config, values, weight = operands.parts.config, operands.values, operands.weight
    head_size, outputs = sizes.head_size, sizes.outputs
    width = sizes.heads * head_size
    ids, positions, rows = _indices(operands, count, entries=outputs)

    def x(spread: float = 1, mean: float = 0, features: int = width) -> Pair:
        drawn = values(count, features, spread=spread, mean=mean)
        return operands.activations(drawn, as_view=count == 7)

    def matrix(role: Any) -> Pair:
        return weight(role, values(outputs, width, spread=width**-0.5))

    def norm(size: int) -> Pair:
        return weight("norm", values(size, spread=0.3, mean=1))

    def bias(size: int) -> Pair:
        return weight("bias", values(size))

    def rotation(size: int) -> Pair:
        angles = values(config.max_model_len, size // 2, spread=3)
        return weight("rotary_table", torch.cat([angles.cos(), angles.sin()], dim=1))

    def stack(*shape: int) -> Pair:
        return weight("stack", values(*shape, spread=shape[-1] ** -0.5))

    def router(spec: ExpertsSpec) -> tuple[Pair, Pair]:
        gains = weight("router", values(spec.num_experts, width, spread=width**-0.5))
        return gains, weight("parameter", values(spec.num_experts, spread=0.1))

    def mixture(spec: ExpertsSpec) -> tuple[Any, ...]:
        inputs, experts, inner = x(), spec.num_experts, spec.intermediate_size
        gains, offsets = router(spec)
        shares = operands.reference.route(
            inputs.reference, gains.reference, offsets.reference, spec
        )
        routing = operands.activations(shares.to(operands.dtype).float(), as_view=False)
        stacks = stack(experts, 2 * inner, width), stack(experts, width, inner)
        return inputs, routing, *stacks, "silu", spec

    def inflow() -> Pair:
        table, states = weight("inflow", values(outputs + 5, width)), values(outputs, width)
        operands.parts.ops.fill(table.device, states)
        operands.reference.fill(table.reference, states)
        return table

    yield "embed", "from an inflow, after fill", lambda: (ids, inflow())
    yield "embed_share", "", lambda: (ids, matrix("head"), outputs // 2)
    yield "embed", "", lambda: (ids, matrix("embedding"))
    yield "embed", "from a tied head", lambda: (ids, matrix("head"))
    yield "linear", f"to {outputs} outputs", lambda: (x(), matrix("linear"))
    yield "linear", "with a bias", lambda: (x(), matrix("linear"), bias(outputs))
    yield "logits", f"to {outputs} outputs", lambda: (x(), matrix("head"))
    yield "rms_norm", "", lambda: (x(), norm(width), 1e-6)
    yield "rms_norm", "over each head", lambda: (x(), norm(head_size), 1e-6)
    yield "rms_norm", "where eps matters", lambda: (x(0.02), norm(width), 1e-3)
    yield "rms_norm", "whose squares overflow float16", lambda: (x(300), norm(width), 1e-6)
    yield "layer_norm", "", lambda: (x(1, 2), norm(width), bias(width), 1e-5)
    yield "layer_norm", "where eps matters", lambda: (x(0.02), norm(width), bias(width), 1e-3)
    rotary = f"with heads of {head_size}"
    yield "rotary", rotary, lambda: (x(), positions, rotation(head_size), head_size)
    if sizes.is_awkward:
        yield "rotary", f"{rotary}, in part", lambda: (x(), positions, rotation(8), head_size)
    for kind in get_args(Activation):
        yield "activation", f"by {kind}", partial(lambda kind: (x(3), kind), kind)
        gated = partial(lambda kind: (x(3, features=2 * outputs), kind), kind)
        yield "gated_activation", f"by {kind}", gated
    yield "gate", "by sigmoid", lambda: (x(), x(3), "sigmoid")
    yield "scale", "", lambda: (x(), 0.22)
    yield (
        "grouped_rms_norm",
        "in a group for each head",
        lambda: (x(), weight("parameter", values(width, spread=0.3, mean=1)), 1e-6, sizes.heads),
    )
    yield "stacked_linear", "", lambda: (x(), stack(sizes.heads, outputs, head_size))
    for spec in _ROUTINGS:
        detail = f"by {spec.scoring}"
        yield "route", detail, partial(lambda spec: (x(), *router(spec), spec), spec)
        yield "experts", detail, partial(mixture, spec)
    yield "add", "", lambda: (x(), x())
    yield "split", "", lambda: (x(), (head_size, width - head_size - 3, 3))
    yield "select_rows", "", lambda: (x(), rows)
    yield "apply", "", lambda: ("product", torch.mul, x(), x())


def _indices(operands: Operands, count: int, entries: int) -> tuple[Pair, Pair, Pair]:
    """Return token ids, positions that end a context, and rows, as `Ops.prepare` makes them."""
    config, cache = operands.parts.config, operands.parts.cache
    step = Step(
        token_ids=[entries - 1, *Random(count).choices(range(entries), k=count - 1)],
        query_lens=[count],
        cached_lens=[config.max_model_len - count],
        block_tables=[list(range(config.max_blocks_per_seq))],
        rows=list(range(count // 2, count, 2)),
    )
    with expecting(f"A chunk of {count} tokens can be prepared.", "Ops.prepare"):
        batch = operands.parts.ops.prepare(step, cache)
    return (
        Pair(batch.token_ids, torch.tensor(step.token_ids)),
        Pair(batch.positions, torch.tensor(step.positions())),
        Pair(batch.rows, torch.tensor(step.rows)),
    )


def _compare(operands: Operands, op: str, arguments: tuple[Any, ...], call: str) -> None:
    pairs = [each if isinstance(each, Pair) else Pair(each, each) for each in arguments]
    actual = getattr(operands.parts.ops, op)(*(pair.device for pair in pairs))
    wanted = getattr(operands.reference, op)(*(pair.reference for pair in pairs))
    tolerance, where = tolerance_for(operands.parts.config), f"Ops.{op}"
    for result, truth in zip(actual, wanted, strict=True) if op == "split" else [(actual, wanted)]:
        found, expected = to_host(result), f"{call} matches the reference"
        require_close(found, truth, tolerance.op, expected, where)
        if op in _AVERAGING_OPS:
            require_unbiased(found, truth, tolerance.gain, expected, where)
        if op != "logits" and result.dtype != operands.dtype:
            expected = f"{call} returns {operands.dtype}, as the model's embedding does."
            raise CheckError(expected, f"It returned {result.dtype}.", where)
    for number, (given, original) in enumerate(pairs, start=1):
        if isinstance(given, Tensor) and not torch.equal(to_host(given), original.float()):
            expected = f"{call} leaves its arguments alone."
            raise CheckError(expected, f"It changed argument {number}.", where)
