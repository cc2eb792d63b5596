"""A published model on the device: how close it is to the reference, and how fast."""

from __future__ import annotations

import time
from functools import partial
from random import Random
from statistics import median
from typing import Any

from bedplate import Engine, SamplingParams, SettingsError
from bedplate_testing.kit.oracle import Oracle
from bedplate_testing.kit.script import random_tokens
from bedplate_testing.kit.target import Target

_TEXT = (
    "The harbour town woke slowly. Fishing boats came in with the tide, and the baker, who had "
    "been up since four, set his first loaves in the window. By nine o'clock the square was full "
    "of stalls. A girl of twelve counted her coins twice, and then bought a map of the northern "
    "islands, because she meant to sail there one day.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Water boils at 100 degrees Celsius at sea level, but at a lower temperature on a mountain, "
    "where the pressure of the air is less."
)
_WORKLOADS = {"decode": (1, 32, 64), "prefill": (1, 512, 1), "batch": (8, 64, 64)}
"""Requests, the tokens of each prompt, and the tokens of each answer."""
_CONTEXT, _ROUNDS = 640, 3


def measure_model(target: Target, model: str) -> dict[str, Any]:
    """Return its KL divergence from float32 on the host and, unless simulated, its speed."""
    with _start(target, model) as engine:
        plan = engine.plan
        token_ids = engine.tokenize(_TEXT)[: plan.max_model_len]
        found = engine.logits(token_ids).double().log_softmax(dim=-1)
        rates = None
        if not plan.config.settings.simulate:
            rates = {name: _rate(engine, *sizes) for name, sizes in _WORKLOADS.items()}
    oracle = Oracle(model, has_add_ons=True)  # They read its format.
    wanted = oracle.logits(token_ids).double().log_softmax(dim=-1)
    oracle.close()
    if not found.isfinite().all():
        return {"error": "The device's logits are not all finite."}
    return {
        "architecture": plan.config.model.architecture,
        "dtype": plan.config.dtype,
        "tokens": len(token_ids),
        "kl": float((wanted.exp() * (wanted - found)).sum(dim=-1).mean()),
        "top_token_agreement": float((wanted.argmax(-1) == found.argmax(-1)).double().mean()),
        "tokens_per_second": rates,
    }


def _start(target: Target, model: str) -> Engine:
    limits = {"max_num_seqs": 8, "warm_up": False}
    settings = {"enable_prefix_caching": False, **target.settings, **limits}
    start = partial(Engine, model, device=target.device, options=target.options, **settings)
    try:
        return start(max_model_len=_CONTEXT)
    except SettingsError:  # Its own context may be shorter. Any other cause is raised again.
        return start()


def _rate(engine: Engine, requests: int, prompt_tokens: int, new_tokens: int) -> float:
    """Count new tokens or, where there is just one, the prompt's."""
    prompt_tokens = max(1, min(prompt_tokens, engine.plan.max_model_len - new_tokens))
    params = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
    random, seconds = Random(0), []
    for _ in range(1 + _ROUNDS):  # The first round compiles.
        prompts = [
            random_tokens(random, engine.plan.config, prompt_tokens) for _ in range(requests)
        ]
        started = time.perf_counter()
        engine.generate(prompts, params)
        seconds.append(time.perf_counter() - started)
    return requests * (new_tokens if new_tokens > 1 else prompt_tokens) / median(seconds[1:])
