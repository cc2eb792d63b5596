"""What the plugins' runners owe to the runner beneath them, which a model may supply."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from bedplate.plugin import Step
from bedplate_testing.kit.checkpoints import TORCH_NONE, TORCH_WHOLE, WITNESSED
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.own_models import TENSOR_DTYPES, Witness
from bedplate_testing.kit.playback import play, require_script_logits
from bedplate_testing.kit.rig import Rig
from bedplate_testing.kit.script import Script, describe, new_sequence_ids, write_script
from bedplate_testing.kit.spy import Parts
from bedplate_testing.kit.verdict import CheckError, expecting

# Three decodes are padded by most runners, and their second step is where a graph is replayed.
_ROUNDS = [
    {"a": 9, "b": 1, "c": 20, "d": 2},
    {"c": 1, "a": 1, "b": 1},
    {"b": 1, "c": 1, "a": 1},
    {"b": 1, "a": 5},
]
# Together they have far more sequences than run at once, so a runner that ends none overflows.
_NUM_SCRIPTS = 10


def check_sequence_ids(lab: Lab) -> None:
    if "sequence-ids" not in lab.features:
        lab.notes.append("Not tried: it is not declared")
        return
    # Of any other model's steps, a runner may keep some or all from the one beneath it.
    models = [WITNESSED, TORCH_NONE] if "torch-models" in lab.features else [WITNESSED]
    for model in models:
        if rig := lab.start_if_supported(model, warm_up=False):
            # An id that the runner never had must be ignored.
            running = set(new_sequence_ids(1))
            for seed in range(_NUM_SCRIPTS):
                script = _with_endings(_write_script(rig, seed), running)
                _play(lab, rig, script, _require_ids)


def check_torch_models(lab: Lab) -> None:
    if "torch-models" not in lab.features:
        lab.notes.append("Not tried: it is not declared")
        return
    for model in (TORCH_WHOLE, TORCH_NONE):
        with expecting(f"{model} starts, or is refused."):
            rig = lab.start_if_supported(model, dtype=lab.finest_dtype, warm_up=False)
        if rig:
            rig.call(_require_plain_tensors)
            _play(lab, rig, _write_script(rig, 0), _require_passed_on)


def _write_script(rig: Rig, seed: int) -> Script:
    return write_script(rig.config, range(rig.engine.plan.num_blocks), _ROUNDS, seed=seed)


def _with_endings(script: Script, running: set[int]) -> Script:
    """End each sequence in the step after its last. Those that are left stay in `running`."""
    scenes = []
    for index, scene in enumerate(script.scenes):
        to_come = {n for later in script.scenes[index:] for n in later.step.sequence_ids}
        step = replace(scene.step, ended_ids=sorted(running - to_come))
        running.difference_update(step.ended_ids)
        running.update(step.sequence_ids)
        scenes.append(scene._replace(step=step))
    return replace(script, scenes=scenes)


def _play(
    lab: Lab, rig: Rig, script: Script, judge: Callable[[Parts, Step, list[Step]], None]
) -> None:
    """Hold the logits against the oracle's, and have `judge` see what became of each step."""

    def run(parts: Parts, step: Step) -> Tensor:
        passed_on = parts.runner.find(Witness).steps
        passed_on.clear()
        logits = parts.runner.run(step)
        judge(parts, step, passed_on)
        return logits

    logits = rig.call(lambda parts: play(parts, script, partial(run, parts)))
    require_script_logits(lab.oracle_of(rig), rig.config, script, logits, rig.model)


def _require_ids(parts: Parts, step: Step, passed_on: list[Step]) -> None:
    sequences = zip(step.sequence_ids, step.query_lens, strict=True)
    owners = [n for n, count in sequences for _ in range(count)]
    tokens = set(zip(owners, step.positions(), step.token_ids, strict=True))
    expected = f"Passed on, {describe(step)} keeps its ids, {step.sequence_ids}; padding has -1."
    for inner in passed_on:
        if len(inner.sequence_ids) != len(inner.query_lens) or not all(
            table[0] == parts.cache.scratch_block if first[0] == -1 else first in tokens
            for first, table in zip(_first_tokens(inner), inner.block_tables, strict=True)
        ):
            found = f"{describe(inner)} and sequence_ids={list(inner.sequence_ids)}"
            raise CheckError(expected, f"The innermost runner got {found}.")
    ended = sorted({n for inner in passed_on for n in inner.ended_ids})
    # A runner may also pass on the endings of earlier steps, which it ran by itself.
    is_right = set(step.ended_ids) <= set(ended) and set(ended).isdisjoint(step.sequence_ids)
    if passed_on and not is_right:
        raise CheckError(
            f"Passed on, {describe(step)} keeps its ended_ids, {step.ended_ids}.",
            f"The innermost runner got {ended}.",
        )


def _first_tokens(step: Step) -> Iterator[tuple[int, int, int]]:
    """Yield each sequence's id, and the position and the id of its first new token."""
    starts = accumulate(step.query_lens[:-1], initial=0)
    for n, position, start in zip(step.sequence_ids, step.cached_lens, starts, strict=True):
        yield n, position, step.token_ids[start]


def _require_passed_on(parts: Parts, step: Step, passed_on: list[Step]) -> None:
    count = sum(len(inner.token_ids) for inner in passed_on)
    if parts.config.model.capture == "none" and count < len(step.token_ids):
        raise CheckError(
            f"With a capture of 'none', all of {describe(step)} reaches the innermost runner.",
            f"It got {count} tokens.",
        )


def _require_plain_tensors(parts: Parts) -> None:
    for name, dtype in TENSOR_DTYPES.items():
        data = parts.runner.model.weights[name].data
        found = data.dtype if isinstance(data, Tensor) else type(data).__name__
        if found != getattr(torch, dtype):
            raise CheckError(
                f"The weight {name!r}, of the role 'tensor', stays a torch tensor of {dtype}.",
                f"It is packed as {found}.",
                "Ops.pack",
            )
