"""Each feature that the plugins declare works."""

from __future__ import annotations

from itertools import product
from random import Random
from typing import Any

from bedplate import SamplingParams
from bedplate_testing.kit.checkpoints import BY_FEATURE, CAPPED, SHARING, SINKS, TWO_ROPES, UNSHARED
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.playback import require_reference_logits
from bedplate_testing.kit.script import random_tokens
from bedplate_testing.kit.verdict import CheckError, expecting

_NEEDS = {
    TWO_ROPES: set(),
    CAPPED: {"soft-capping"},
    SINKS: {"attention-sinks", "clamped-experts"},
    SHARING: {"shared-kv", "learned-scales"},
    UNSHARED: {"learned-scales"},
    BY_FEATURE["added-biases"]: {"added-biases"},
}
_WAYS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.8},
    {"temperature": 1.7, "top_k": 3},
    {"temperature": 1.3, "min_p": 0.2},
    {"temperature": 0.8, "top_p": 0.5},
    {"temperature": 1, "top_k": 40, "min_p": 0.1, "top_p": 0.7},
)


def check_features(lab: Lab) -> None:
    if "ops" in lab.features:
        _check_later_ops(lab)
        return
    declared = [feature for feature in BY_FEATURE if feature in lab.features]
    for feature in declared:
        with expecting(f"A model runs that needs the feature {feature!r}, which is declared."):
            rig = lab.start(BY_FEATURE[feature], dtype=lab.finest_dtype, warm_up=False)
        require_reference_logits(lab, rig, BY_FEATURE[feature])
    lab.notes.append(", ".join(declared) or "Not tried: no feature of a model is declared")


def _check_later_ops(lab: Lab) -> None:
    """A device may refuse these models, as it does if it lacks one of their features."""
    tried, covered = [], set[str]()
    for model, needs in _NEEDS.items():
        if needs and needs <= covered:
            continue
        if needs <= lab.features and (
            rig := lab.start_if_supported(model, dtype=lab.finest_dtype, warm_up=False)
        ):
            require_reference_logits(lab, rig, model)
            tried.append(model)
            covered |= needs
    lab.notes.append(", ".join(tried) or "Not tried: each of its models is refused")
    for feature in sorted(lab.features & set[str]().union(*_NEEDS.values()) - covered):
        lab.notes.append(f"Not tried: {feature!r}, since no model that needs it can run")


def check_sampling(lab: Lab) -> None:
    if "sampling" not in lab.features:
        lab.notes.append("Not tried: it is not declared")
        return
    rig, random = lab.start(warm_up=False, enable_prefix_caching=False), Random(0)
    cases = list(product(range(4), _WAYS))
    prompts = [random_tokens(random, rig.config, 5) for _ in cases]

    def generate(on_host: range) -> list[list[int]]:
        # Asking for logprobs keeps a request's sampling on the host.
        params = [
            SamplingParams(
                max_tokens=8, ignore_eos=True, seed=n, logprobs=0 if n in on_host else None, **way
            )
            for n, (_, way) in enumerate(cases)
        ]
        return [output.token_ids for output in rig.engine.generate(prompts, params)]

    wanted, actual = generate(range(len(cases))), generate(range(0, len(cases), 5))
    for (_, way), ours, hosts in zip(cases, actual, wanted, strict=True):
        if ours != hosts:
            raise CheckError(
                f"With {way}, the device chooses the host's tokens: {hosts}.", f"It chose {ours}."
            )
    if not (count := rig.spy.observer.num_sampled):
        raise CheckError("The device chooses some tokens.", "It left every row to the host.")
    lab.notes.append(f"The device chose {count} tokens")
