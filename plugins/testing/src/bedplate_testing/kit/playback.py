"""Running a script on the device, and holding its logits against the oracle's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from bedplate.plugin import Config, Step
from bedplate_testing.kit.blocks import mark_blocks
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.oracle import Oracle
from bedplate_testing.kit.rig import Rig
from bedplate_testing.kit.script import Round, Script, brief_rounds, describe, write_script
from bedplate_testing.kit.spy import Parts
from bedplate_testing.kit.tolerance import (
    require_close,
    require_typical,
    require_unbiased,
    to_host,
    tolerance_for,
)
from bedplate_testing.kit.verdict import expecting

_Cached = dict[tuple[str, int], list[Tensor]]


def play(parts: Parts, script: Script, run: Callable[[Step], Tensor] | None = None) -> list[Tensor]:
    """Return each step's logits from `run`, by default the runners'. Its blocks begin dirty."""
    mark_blocks(parts, [block for table in script.tables.values() for block in table])
    logits = []
    for step, _ in script.scenes:
        with expecting(f"The device runs {describe(step)}."):
            logits.append(to_host((run or parts.runner.run)(step)))
    return logits


def require_reference_logits(
    lab: Lab,
    rig: Rig,
    what: str,
    rounds: Sequence[Round] | None = None,
    blocks: Sequence[int] | None = None,
    run: Callable[[Parts, Step], Tensor] | None = None,
) -> None:
    blocks = blocks or range(rig.engine.plan.num_blocks)
    script = write_script(rig.config, blocks, rounds or brief_rounds(rig.config))
    oracle, tolerance = lab.oracle_of(rig), tolerance_for(rig.config)

    def play_and_read(parts: Parts) -> tuple[list[Tensor], _Cached]:
        return play(parts, script, run and partial(run, parts)), _read_cached(parts, script)

    logits, cached = rig.call(play_and_read)
    require_script_logits(oracle, rig.config, script, logits, what)
    # RoPE depends only on distances, so wrong positions show only in the cached keys.
    for (name, layer), found in cached.items():
        truth = oracle.cached(script.tokens[name], layer)
        for noun, actual, wanted in zip(("keys", "values"), found, truth, strict=True):
            expected = f"The {noun} that {what} caches in layer {layer} match the reference"
            where = "the positions that the runner uses, and Cache.read_block"
            require_close(actual.flatten(1), wanted.flatten(1), tolerance.logits, expected, where)


def require_script_logits(
    oracle: Oracle, config: Config, script: Script, logits: Sequence[Tensor], what: str
) -> None:
    """Hold each step's logits against the oracle's, and then all of them together."""
    truth = {name: oracle.logits(ids) for name, ids in script.tokens.items()}
    tolerance, all_wanted = tolerance_for(config), []
    for scene, actual in zip(script.scenes, logits, strict=True):
        rows = [truth[name][position] for name, position in scene.row_origins]
        wanted = torch.stack(rows) if rows else torch.empty(0, config.model.vocab_size)
        expected = f"The logits of {what} match the reference in {describe(scene.step)}"
        require_close(actual, wanted, tolerance.logits, expected)
        all_wanted.append(wanted)
    together = torch.cat(list(logits)), torch.cat(all_wanted)
    expected = f"In {config.dtype}, the logits of {what} match the reference"
    require_typical(*together, tolerance.typical, expected)
    require_unbiased(*together, tolerance.gain, expected)


def _read_cached(parts: Parts, script: Script) -> _Cached:
    """Return each sequence's keys and values, in the first and the last layer that has any."""
    cache, cached = parts.cache, {}
    parts.device.synchronize()
    for name, layer in product(script.tables, cache.paged_layers[:1] + cache.paged_layers[1:][-1:]):
        with expecting("Blocks can be read.", "Cache.read_block"):
            blocks = [cache.read_block(layer, block) for block in script.tables[name]]
        length = len(script.tokens[name])
        cached[name, layer] = [to_host(torch.cat(x))[:length] for x in zip(*blocks, strict=True)]
    return cached
