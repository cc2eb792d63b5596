import subprocess
import sys

import pytest
import torch

from bedplate import Engine, SamplingParams
from bedplate.plugin import DeviceError, Manifest, Runner, hookimpl
from support.checkpoints import VOCAB_SIZE, make_checkpoint
from support.logits_tap import LogitsTap
from support.oracle import oracle_logits

# Three prompts pad to four rows, and their tables cross the buckets of 1, 2 and 3 blocks.
PROMPTS = [list(range(10, 13)), list(range(20, 32)), list(range(40, 54))]
GREEDY = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)
NUM_BUCKETS = 9
RELEASE = [7, 7]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("llama"))


def start(folder, *, options=None, **settings):
    options = {"simulator.memory": "16MiB", **(options or {})}
    limits = {"max_model_len": 48, "max_num_seqs": 4}
    return Engine(folder, device="cuda", simulate=True, options=options, **limits, **settings)


def compiles(engine):
    return engine.stats().counters.get("compiles")


@pytest.fixture(scope="module")
def tapped(folder):
    tap = LogitsTap()
    with start(folder, plugins=[tap]) as engine:
        yield engine, tap


def test_padded_replays_give_the_logits_of_transformers(folder, tapped):
    engine, tap = tapped
    for output in engine.generate(PROMPTS, GREEDY):
        tokens = [*output.prompt_token_ids, *output.token_ids[:-1]]
        expected = oracle_logits(folder, tokens)[-GREEDY.max_tokens :]
        actual = torch.from_numpy(tap.logits_of(output))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_warm_up_captures_every_bucket_and_serving_none(tapped):
    engine, _ = tapped
    for prompts in (PROMPTS, PROMPTS[:2], PROMPTS[:1]):
        engine.generate(prompts, GREEDY)
        assert compiles(engine) == NUM_BUCKETS


def test_the_budget_holds_what_the_profile_run_measured(tapped):
    plan = tapped[0].plan
    items = {item.name: item.size_bytes for item in plan.budget.items}
    assert items["activations"] > items["graphs"] > 0
    # Four rows of float32 logits, and the profile run's own cache.
    assert items["buffers"] == 4 * VOCAB_SIZE * 4 + plan.cache_cost.fixed_bytes


@pytest.fixture(scope="module")
def cold(folder):
    """An engine that did not warm up, and releases its weights on seeing the prompt `RELEASE`."""

    class Releasing(Runner):
        def run(self, step):
            if list(step.token_ids) == RELEASE:
                self.inner.release({"weights"})
                self.inner.restore({"weights"})
            return self.inner.run(step)

    class Plugin:
        manifest = Manifest(contract=1, name="releasing")

        @hookimpl
        def bedplate_wrap_graph(self, runner):
            return Releasing(runner)

    with start(folder, warm_up=False, plugins=[Plugin()]) as engine:
        yield engine, compiles(engine)


def captures_for(engine, prompt):
    before = compiles(engine)
    engine.generate([prompt], SamplingParams(max_tokens=4, ignore_eos=True))
    return compiles(engine) - before


@pytest.mark.slow
def test_without_warm_up_a_graph_is_captured_at_first_use(cold):
    engine, at_start = cold
    two_blocks = list(range(20))
    assert [at_start, captures_for(engine, two_blocks), captures_for(engine, two_blocks)] == [
        0,
        1,
        0,
    ]


def test_releasing_memory_drops_the_graphs(cold):
    engine, _ = cold
    captures_for(engine, [1, 2])
    assert [captures_for(engine, [1, 2]), captures_for(engine, RELEASE)] == [0, 1]


@pytest.mark.slow
def test_enforce_eager_has_no_graphs_and_the_same_tokens(folder, tapped):
    with start(folder, enforce_eager=True) as engine:
        (output,) = engine.generate(PROMPTS[:1], GREEDY)
        assert compiles(engine) is None
    assert output.token_ids == tapped[0].generate(PROMPTS[:1], GREEDY)[0].token_ids


def test_a_busy_gpu_is_reported_with_the_next_step(folder):
    with pytest.raises(DeviceError, match=r"Cannot take GPU 0: .*busy.*nvidia-smi"):
        start(folder, options={"simulator.busy": True})


@pytest.mark.slow
def test_it_passes_the_conformance_kit_on_its_simulator():
    command = [sys.executable, "-m", "bedplate", "check", "--device", "cuda", "--simulate"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_tokens_chosen_on_the_device_are_the_hosts(folder):
    def generate(engine, **more):
        ways = [{"temperature": 0}, {"top_k": 5}, {"top_p": 0.8}]
        params = [SamplingParams(max_tokens=12, seed=3, **way, **more) for way in ways]
        return [output.token_ids for output in engine.generate(PROMPTS, params)]

    with start(folder, warm_up=False) as engine:
        assert engine.plan.facts["sampling"] == "on the device"
        assert generate(engine) == generate(engine, logprobs=0)
