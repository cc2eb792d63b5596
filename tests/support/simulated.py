"""For engines on simulated devices. Plugins are made in functions, so that they can be spawned."""

import json
import random
import subprocess
import sys

import torch
import transformers

from bedplate import SamplingParams
from bedplate.plugin import VERSION_1_FEATURES, Manifest, Runner, WarmUp, hookimpl


def bedplate(*arguments, **keywords):
    command = [sys.executable, "-m", "bedplate", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **keywords)


def card_witness(features=VERSION_1_FEATURES):
    """Return an add-on that reports the card's own count, not the plugin's."""

    class Counting(Runner):
        def counters(self):
            from bedplate_testing.simulation import active_device

            return {**self.inner.counters(), "card": active_device().compiles}

    class Witness:
        manifest = Manifest(contract=1, features=features)

        @hookimpl
        def bedplate_wrap_graph(self, runner):
            return Counting(runner)

    return Witness()


def assert_as_close_as_rounding_allows(folder, outputs, dtype=torch.bfloat16):
    """Our logprobs may stray from float32's by half as much again as transformers' own do."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = [load(folder, dtype=each) for each in (torch.float32, dtype)]
    ours, theirs = [], []
    for output in outputs:
        tokens = torch.tensor([output.prompt_token_ids + output.token_ids])
        scored = (output.prompt_logprobs or [None])[1:] + output.logprobs
        with torch.no_grad():
            exact, rounded = (
                model(tokens).logits[0, :-1].float().log_softmax(-1).gather(1, tokens[0, 1:, None])
                for model in models
            )
        ours += (
            exact[-len(scored) :, 0] - torch.tensor([each.logprob for each in scored])
        ).tolist()
        theirs += (exact - rounded)[-len(scored) :, 0].tolist()
    ours, theirs = torch.tensor(ours).abs(), torch.tensor(theirs).abs()
    assert ours.mean() < 1.5 * theirs.mean()
    assert ours.max() < 1.5 * theirs.max()


def mixed_workload(count):
    """Yield prompts and parameters for a context of 128, with shared prefixes and scoring."""
    draws = random.Random(0)
    stems = [[draws.randrange(3, 300) for _ in range(draws.randint(20, 90))] for _ in range(4)]
    for _ in range(count):
        stem = draws.choice([[], *stems])
        prompt = stem + [draws.randrange(3, 300) for _ in range(draws.randint(1, 25))]
        params = SamplingParams(
            max_tokens=draws.randint(1, min(20, 128 - len(prompt))),
            seed=draws.randrange(1000),
            ignore_eos=True,
            logprobs=0,
            prompt_logprobs=0 if draws.random() < 0.1 else None,
        )
        yield prompt, params


def inspecting(inspect):
    """Return an add-on that calls `inspect` in the worker, and reports what it returns."""

    class Inspector:
        @hookimpl(wrapper=True)
        def bedplate_warm_up(self, config, runner):
            reports = yield
            return [*reports, WarmUp(summary=json.dumps(inspect(config, runner)))]

    return Inspector()


def report_of(engine):
    with engine:
        return json.loads(engine.plan.warm_ups[0].summary)
