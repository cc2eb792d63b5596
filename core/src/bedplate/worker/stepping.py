"""One rank's part in a step: from the stage before, through its runner, to the stage after."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from bedplate.models.shares.stage import INFLOW
from bedplate.plugin import Config, DeviceError, Runner, Step

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from bedplate.worker.groups import Groups


def run_step(
    step: Step, runner: Runner, config: Config, groups: Groups | None
) -> NDArray[np.float32] | None:
    """Return its share of the logits, or None if the driver needs nothing from this rank."""
    model, placement = config.model, config.placement
    if groups and config.settings.pipeline_parallel_size > 1:
        step = _for_stage(step, runner, config, groups)
    logits = runner.run(step)
    expected = (len(step.rows), model.output_size)
    if (shape := getattr(logits, "shape", None)) != expected:
        raise DeviceError(
            f"The runner {type(runner).__qualname__} returned logits of shape {shape}, "
            f"not {expected}. Update or disable the plugin that supplies it."
        )
    logits = logits.cpu().float()
    if groups and model.feeds_stage:
        groups.send_states(logits)
        return None
    # Tensor ranks share out a vocabulary, but each has the whole of a hidden state.
    return None if model.task == "embed" and placement.tensor_rank else logits.numpy()


def _for_stage(step: Step, runner: Runner, config: Config, groups: Groups) -> Step:
    every_row = list(range(len(step.token_ids)))
    if config.placement.pipeline_rank:
        states = groups.receive_states(len(every_row), config.model.hidden_size)
        runner.model.ops.fill(runner.model.weights[INFLOW], states)
        step = replace(step, token_ids=every_row)
    if not config.num_state_slots:  # Other stages may have some.
        step = replace(step, state_slots=[0] * len(step.query_lens))
    return replace(step, rows=every_row) if config.model.feeds_stage else step
