"""The device against itself: wrapped and eager, batched and alone."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from bedplate.plugin import Step
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.playback import play, require_script_logits
from bedplate_testing.kit.rig import Rig
from bedplate_testing.kit.script import Origin, Script, describe, varied_rounds, write_script
from bedplate_testing.kit.spy import Parts
from bedplate_testing.kit.tolerance import require_close, tolerance_for
from bedplate_testing.kit.verdict import CheckError


def check_graph(lab: Lab) -> None:
    compare_with_eager(lab, lab.warm_rig())


def check_invariance(lab: Lab) -> None:
    if lab.capabilities.batch_invariant:
        lab.warm_rig().call(_compare_with_alone)
    else:
        lab.notes.append("Not tried: the device does not declare it")


def compare_with_eager(lab: Lab, rig: Rig) -> None:
    """A whole-model runtime has no eager model, so the oracle takes that one's place."""
    if lab.has_ops:
        rig.call(_compare_with_eager)
        return
    for seed in (1, 2):
        blocks, rounds = range(rig.engine.plan.num_blocks), varied_rounds(rig.config)
        script = write_script(rig.config, blocks, rounds, seed=seed)
        logits = rig.call(partial(play, script=script))
        require_script_logits(lab.oracle_of(rig), rig.config, script, logits, rig.model)


def _compare_with_eager(parts: Parts) -> None:
    config, cache = parts.config, parts.cache

    def run_eagerly(step: Step) -> Tensor:
        return parts.runner.model.forward(parts.ops.prepare(step, cache), cache)

    # The second script has the first one's shapes, but other tokens in other blocks.
    for seed in (1, 2):
        script = write_script(config, range(cache.num_blocks), varied_rounds(config), seed=seed)
        passes = zip(play(parts, script), play(parts, script, run_eagerly), strict=True)
        for (step, _), (wrapped, eager) in zip(script.scenes, passes, strict=True):
            expected = f"The runner's logits match the eager model's in {describe(step)}"
            require_close(wrapped, eager, tolerance_for(config).logits, expected)


def _compare_with_alone(parts: Parts) -> None:
    config, blocks = parts.config, range(parts.cache.num_blocks)
    mixed = write_script(config, blocks, varied_rounds(config))
    one_by_one = [{name: len(tokens)} for name, tokens in mixed.tokens.items()]
    alone = _rows(parts, write_script(config, blocks, one_by_one, every_row=True))
    for origin, row in _rows(parts, mixed).items():
        if not torch.equal(row, alone[origin]):
            raise CheckError(
                "A token's logits are bit-identical in a mixed batch and alone.",
                f"At position {origin.position} they differ by up to "
                f"{(row - alone[origin]).abs().max():.2g}.",
            )


def _rows(parts: Parts, script: Script) -> dict[Origin, Tensor]:
    return {
        origin: row
        for scene, logits in zip(script.scenes, play(parts, script), strict=True)
        for origin, row in zip(scene.row_origins, logits, strict=True)
    }
