"""The `draft` drafter. Its clock is simulated, so that no test depends on the machine's speed."""

import threading

import pytest
from safetensors.torch import load_file, save_file

from bedplate import Engine, ModelError, SamplingParams, SettingsError
from bedplate.builtin.draft import drafter
from bedplate.builtin.draft.model import DraftModel
from bedplate.engine.scheduler import Scheduler
from support.checkpoints import make_checkpoint

PROMPTS = [[(7 * n * n + start) % 290 + 5 for n in range(20 * start)] for start in (1, 2, 3)]
GREEDY = SamplingParams(max_tokens=120, temperature=0, ignore_eos=True)


class Clock:
    """A step of the target takes 1. A token of the draft model takes `draft_s`, or less to read."""

    def __init__(self):
        self.now, self.draft_s, self.windows = 0.0, 0.02, []


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock, update, extend, read = Clock(), Scheduler.update, DraftModel.extend, {}
    is_drafting = False

    def timed_update(self, *arguments):
        clock.now += 0 if is_drafting else 1
        return update(self, *arguments)

    def timed_extend(self, token_ids, salt, limit, take):
        def timed_take(*arguments):
            clock.now += clock.draft_s
            return take(*arguments)

        nonlocal is_drafting
        clock.windows.append(list(token_ids))
        known = read.get(salt, [])
        num_new = len(token_ids) - len(known) * (list(token_ids[: len(known)]) == known)
        clock.now += num_new * clock.draft_s / 10
        read[salt], is_drafting = list(token_ids), True
        try:
            extend(self, token_ids, salt, limit, timed_take)
        finally:
            is_drafting = False

    monkeypatch.setattr(Scheduler, "update", timed_update)
    monkeypatch.setattr(DraftModel, "extend", timed_extend)
    monkeypatch.setattr(drafter, "perf_counter", lambda: clock.now)
    return clock


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("target"), max_position_embeddings=4096)


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """A model of the same vocabulary, which agrees with the target only by chance."""
    folder = make_checkpoint(tmp_path_factory.mktemp("stranger"), tie_word_embeddings=False)
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].roll(1, dims=0)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def start(target, model=None, **options):
    options |= {"model": str(model)} if model else {}
    return Engine(
        target, speculative="draft", options={f"draft.{k}": x for k, x in options.items()}
    )


def tokens(engine, prompts=PROMPTS, params=GREEDY):
    return [output.token_ids for output in engine.generate(prompts, params)]


def count_engines():
    return sum(thread.name == "bedplate-engine" for thread in threading.enumerate())


@pytest.mark.parametrize("prompts", [PROMPTS[:1], PROMPTS], ids=["alone", "batched"])
@pytest.mark.parametrize("temperature", [0, 0.2])
@pytest.mark.parametrize("quantization", ["auto", "none"])
def test_the_tokens_are_those_of_plain_decoding(target, prompts, temperature, quantization):
    params = SamplingParams(max_tokens=60, temperature=temperature, seed=1, ignore_eos=True)
    with Engine(target) as plain, start(target, quantization=quantization) as engine:
        assert tokens(engine, prompts, params) == tokens(plain, prompts, params)
        if len(prompts) == 1:
            assert engine.stats().accepted_tokens > 0


def test_a_good_draft_saves_most_steps(target, clock):
    with start(target, target, quantization="none") as engine:
        started = clock.now
        tokens(engine, PROMPTS[:1])
        stats = engine.stats()
    assert stats.accepted_tokens == stats.drafted_tokens
    assert clock.now - started < GREEDY.max_tokens / 2


@pytest.mark.parametrize(("is_right", "draft_s"), [(False, 0.05), (False, 0.4), (True, 1.5)])
def test_a_wrong_or_slow_draft_costs_little(target, stranger, clock, is_right, draft_s):
    clock.draft_s, count = draft_s, 1000
    with start(target, target if is_right else stranger, quantization="none") as engine:
        started, clock.windows = clock.now, []
        tokens(
            engine, [[5, 6, 7]], SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
        )
    assert len(clock.windows) > 1  # It goes on trying.
    assert clock.now - started < count / 0.95


def test_of_a_long_sequence_the_draft_reads_the_start_and_the_end(target, clock):
    prompt = [(n * n) % 290 + 5 for n in range(3000)]
    with Engine(target) as plain, start(target, quantization="none") as engine:
        clock.windows.clear()
        [generated] = tokens(engine, [prompt])
        assert [generated] == tokens(plain, [prompt])
    assert clock.windows[0][:4] == prompt[:4]
    assert clock.windows[0][-100:] == [*prompt, *generated[:2]][-100:]
    assert max(map(len, clock.windows)) < 2048


def test_the_draft_sleeps_and_closes_with_its_target(target):
    before = count_engines()
    with start(target) as engine:
        expected = tokens(engine, PROMPTS[:1])
        engine.sleep()
        assert count_engines() == before + 1
        engine.wake()
        drafted = engine.stats().drafted_tokens
        assert tokens(engine, PROMPTS[:1]) == expected
        assert engine.stats().drafted_tokens > drafted
        engine.load(target)
        assert count_engines() == before + 2
        engine.unload()
        assert count_engines() == before + 1
        engine.load(target)
    assert count_engines() == before


def test_a_draft_that_is_gone_on_waking_costs_only_the_drafts(target, tmp_path, warnings):
    with start(target, folder := make_checkpoint(tmp_path / "draft")) as engine:
        expected = tokens(engine)
        engine.sleep()
        folder.rename(tmp_path / "moved")
        engine.wake()
        assert tokens(engine) == expected
    [line] = warnings
    assert "draft model" in line


def test_another_vocabulary_is_refused_and_the_present_model_serves(target, tmp_path):
    other, before = make_checkpoint(tmp_path, vocab_size=400), count_engines()
    with pytest.raises(SettingsError, match=r"has 400 tokens, but the target has 3\d\d"):
        start(target, other)
    with start(target, target) as engine:
        expected = tokens(engine)
        with pytest.raises(SettingsError, match="but the target has 400"):
            engine.load(other)
        assert tokens(engine) == expected
    assert count_engines() == before


def test_a_missing_draft_is_named(target):
    with pytest.raises(ModelError, match=r"The draft model '\./absent' cannot run\. .*no folder"):
        start(target, "./absent")


def test_the_targets_variables_do_not_reach_the_draft(target, monkeypatch):
    monkeypatch.setenv("BEDPLATE_SPECULATIVE", "draft")
    monkeypatch.setenv("BEDPLATE_DRAFT__MAX_DRAFT", "2")
    before = count_engines()
    with Engine(target) as engine:
        assert count_engines() == before + 2
    with Engine(target, reads_environment=False) as engine:
        engine.load(target)
        assert engine.plan.config.settings.speculative is None


def test_a_checkpoint_that_was_saved_quantised_drafts_as_it_is(tmp_path):
    with Engine(make_checkpoint(tmp_path / "source"), quantization="int6") as engine:
        engine.save_sharded_state(tmp_path / "saved")
        expected = engine.generate(PROMPTS[0], GREEDY)[0].token_ids
        engine.load(tmp_path / "saved", speculative="draft")
        assert engine.generate(PROMPTS[0], GREEDY)[0].token_ids == expected
        assert engine.stats().accepted_tokens
