"""Whole requests through the scheduler, in a cache that is too small for them."""

from __future__ import annotations

from random import Random

import torch

from bedplate import Output, SamplingParams
from bedplate.plugin import CacheCost, Config
from bedplate_testing.kit.checkpoints import DELTA, WINDOWED
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.oracle import Oracle
from bedplate_testing.kit.rig import Rig
from bedplate_testing.kit.script import random_tokens
from bedplate_testing.kit.spy import OF_THE_SCHEDULER, Spy
from bedplate_testing.kit.tolerance import require_close, tolerance_for

_PARAMS = SamplingParams(max_tokens=12, ignore_eos=True, seed=0, logprobs=128)


def check_generation(lab: Lab) -> None:
    _compete(lab, lab.warm_rig())
    for feature, model in zip(OF_THE_SCHEDULER, (WINDOWED, DELTA), strict=True):
        if feature in lab.features:
            spy = Spy(_barely_enough, only_schedules=True)
            lab.notes.append(f"With {feature!r}, on {model}:")
            if rig := lab.start_if_supported(model, spy=spy, warm_up=False):
                _compete(lab, rig)


def _barely_enough(config: Config, cost: CacheCost) -> int:
    return cost.total_bytes(2 * config.blocks_held(config.max_model_len))


def _compete(lab: Lab, rig: Rig) -> None:
    config, engine, random = rig.config, rig.engine, Random(1 << 30)
    span, bound = config.max_model_len // 3, tolerance_for(config).logits
    oracle = lab.oracle_of(rig)
    before = engine.stats()

    # Each ends just short of a block's end, so that growing soon preempts one of them.
    long = [random_tokens(random, config, 2 * span - 5) for _ in range(4)]
    stem = long[-1][: span + 3]
    related = [stem + random_tokens(random, config, count) for count in (1, 9, span)]
    short = [random_tokens(random, config, count) for count in (1, 2, 17)]
    waves = {"competing for blocks": long, "sharing a prefix": related + short}
    if "state-snapshots" in config.features:
        waves["that come again"] = related
    for kind, prompts in waves.items():
        for output in engine.generate(prompts, _PARAMS):
            expected = (
                f"Among requests {kind}, the logits for a prompt of {len(output.prompt_token_ids)} "
                f"tokens, {output.num_cached_tokens} of them cached, match the reference"
            )
            require_reference_logprobs(oracle, output, bound, expected)

    after = engine.stats()
    chunked = sum(len(p) > config.settings.max_num_batched_tokens for p in long + related)
    lab.notes.append(
        f"Chunked prompts: {chunked}; tokens from the prefix cache: "
        f"{after.cached_tokens - before.cached_tokens}; "
        f"preemptions: {after.preemptions - before.preemptions}"
    )


def require_reference_logprobs(oracle: Oracle, output: Output, bound: float, expected: str) -> None:
    """The oracle scores the device's own tokens, so rounding cannot send the two separate ways."""
    assert output.logprobs is not None
    logits = oracle.logits(output.prompt_token_ids + output.token_ids[:-1])
    logits = logits[len(output.prompt_token_ids) - 1 :]
    likeliest = torch.tensor([list(entry.top) for entry in output.logprobs])
    logprobs = torch.tensor([list(entry.top.values()) for entry in output.logprobs])
    actual = logprobs + logits.logsumexp(dim=1, keepdim=True)
    require_close(actual, logits.gather(1, likeliest), bound, expected)
