"""Whole models, through every runner, against the reference."""

from __future__ import annotations

from itertools import product

from bedplate_testing.kit.checkpoints import MODELS
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.playback import require_reference_logits


def check_models(lab: Lab) -> None:
    usual = lab.configure().dtype
    for dtype, model in product(dict.fromkeys([usual, lab.finest_dtype]), MODELS):
        if rig := lab.start_if_supported(model, dtype=dtype, warm_up=False):
            require_reference_logits(lab, rig, model)


def check_long_context(lab: Lab) -> None:
    rig = lab.full_rig()
    context, num_blocks = rig.config.max_model_len, rig.engine.plan.num_blocks
    highest = range(num_blocks)[-rig.config.max_blocks_per_seq :]
    rounds = [{"a": 7}, {"a": context - 9}, {"a": 1}, {"a": 1}]
    what = f"a sequence in blocks {highest[0]} to {highest[-1]}"
    require_reference_logits(lab, rig, what, rounds, highest)
