"""Running a script on the device, and holding its logits against the oracle's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from bedplate.plugin import Step
from bedplate_testing.kit.blocks import mark_blocks
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.rig import Rig
from bedplate_testing.kit.script import Round, Script, brief_rounds, describe, write_script
from bedplate_testing.kit.spy import Parts
from bedplate_testing.kit.tolerance import require_close, to_host, tolerance_for
from bedplate_testing.kit.verdict import expecting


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
    logits = rig.call(lambda parts: play(parts, script, run and partial(run, parts)))
    truth = {name: lab.oracle(rig.model).logits(ids) for name, ids in script.tokens.items()}
    for scene, actual in zip(script.scenes, logits, strict=True):
        rows = [truth[name][position] for name, position in scene.row_origins]
        wanted = torch.stack(rows) if rows else torch.empty(0, rig.config.model.vocab_size)
        expected = f"The logits of {what} match the reference in {describe(scene.step)}"
        require_close(actual, wanted, tolerance_for(rig.config).logits, expected)
