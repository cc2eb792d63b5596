"""Attention by itself, over dirty and scattered blocks, in every kind of step."""

from __future__ import annotations

from functools import partial

import torch

from bedplate.plugin import AttentionSpec
from bedplate_testing.kit.blocks import mark_blocks, read_blocks
from bedplate_testing.kit.checkpoints import ODD, PLAIN, WINDOWED
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.operands import Operands
from bedplate_testing.kit.oracle import Oracle
from bedplate_testing.kit.script import describe, varied_rounds, write_script
from bedplate_testing.kit.spy import Parts
from bedplate_testing.kit.tolerance import require_close, to_host, tolerance_for
from bedplate_testing.kit.verdict import expecting


def check_attention(lab: Lab) -> None:
    if not lab.has_ops:
        lab.notes.append("Not tried: a whole-model runtime has no single ops")
        return
    for dtype in lab.capabilities.dtypes:
        for model in (PLAIN, ODD, WINDOWED):
            settings = {"dtype": dtype, "enforce_eager": True, "warm_up": False, "runner": ()}
            if rig := lab.start_if_supported(model, **settings):
                rig.call(partial(_attend, oracle=lab.oracle(model)))


def _attend(parts: Parts, oracle: Oracle) -> None:
    config, cache, ops = parts.config, parts.cache, parts.ops
    layer = len(cache.layers) - 1  # The one with the window, if any has.
    spec = config.model.layers[layer]
    assert isinstance(spec, AttentionSpec)
    window = f", a window of {spec.sliding_window}" if spec.sliding_window else ""
    setting = (
        f"In {config.dtype}, with {spec.num_heads} query and {spec.num_kv_heads} KV heads "
        f"of {spec.head_size}{window}"
    )
    sizes = [n * spec.head_size for n in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)]
    bound, operands = tolerance_for(config).op, Operands(parts, oracle.ops)
    script = write_script(config, range(cache.num_blocks), varied_rounds(config))
    inputs = {name: operands.values(len(ids), sum(sizes)) for name, ids in script.tokens.items()}
    truth = {name: oracle.attention(layer, *torch.split(x, sizes, 1)) for name, x in inputs.items()}

    mark_blocks(parts)
    for step, origins in script.scenes:
        with expecting(f"{setting}, attention runs in {describe(step)}."):
            fused = operands.upload(torch.stack([inputs[name][at] for name, at in origins]))
            query, key, value = torch.split(fused, sizes, dim=1)
            batch = ops.prepare(step, cache)
            actual = to_host(ops.attention(query, key, value, batch, cache.layers[layer], spec))
        wanted = torch.stack([truth[name][at] for name, at in origins])
        expected = f"{setting}, attention matches the reference in {describe(step)}"
        require_close(actual, wanted, bound, expected)

    for name, table in script.tables.items():
        stored = read_blocks(parts, table)[layer].transpose(1, 2).flatten(0, 1).flatten(1)
        given = inputs[name][:, sizes[0] :]
        expected = f"{setting}, read_block finds the keys and values that attention was given"
        where = "whether Ops.attention and Cache.read_block agree on the layout"
        require_close(stored[: len(given)], given, bound, expected, where)
