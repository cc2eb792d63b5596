"""A step may write only to the slots of its own new tokens, and to the scratch block."""

from __future__ import annotations

from bedplate.plugin import SequenceShape, Step
from bedplate_testing.kit.blocks import Watch
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.script import describe, varied_rounds, write_script
from bedplate_testing.kit.spy import Parts
from bedplate_testing.kit.verdict import expecting


def check_padding(lab: Lab) -> None:
    lab.warm_rig().call(_run_real_steps)


def check_dummy_steps(lab: Lab) -> None:
    lab.warm_rig().call(_run_dummy_steps)


def _run_real_steps(parts: Parts) -> None:
    config, watch = parts.config, Watch(parts)
    # Stray padding tends to land in the first or the last block, so nobody owns one of them.
    for blocks in (range(1, parts.cache.num_blocks), range(parts.cache.num_blocks - 1)):
        for step, _ in write_script(config, blocks, varied_rounds(config)).scenes:
            with expecting(f"The device runs {describe(step)}."):
                parts.runner.run(step)
            watch.require_untouched(describe(step), step)


def _run_dummy_steps(parts: Parts) -> None:
    config, watch = parts.config, Watch(parts)
    for real, _ in write_script(
        config, range(parts.cache.num_blocks), varied_rounds(config)
    ).scenes:
        lengths = zip(real.query_lens, real.cached_lens, strict=True)
        shapes = [SequenceShape(query_len=query, cached_len=cached) for query, cached in lengths]
        what = f"the dummy form of {describe(real)}"
        with expecting(f"The device runs {what}."):
            parts.runner.run(Step.made_up(shapes, parts.cache))
        watch.require_untouched(what)
    with expecting("The device runs the largest dummy step."):
        parts.run_step()
    watch.require_untouched("the largest dummy step")
