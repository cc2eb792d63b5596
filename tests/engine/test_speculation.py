"""Whatever a drafter guesses, callers get what plain decoding gives them."""

import itertools
import sys
from dataclasses import replace
from functools import partial
from random import Random

import numpy as np
import pytest

from bedplate import Engine, EngineError, PluginError, SamplingParams, SettingsError
from bedplate.engine.generation import CompletionSequence, Generation
from bedplate.engine.request import deliver
from bedplate.engine.sampler import Sampler, penalised_in_prompt
from bedplate.engine.scheduler import Scheduler
from bedplate.engine.speculative import Speculator
from bedplate.engine.stops import TokenRules
from bedplate.plugin import Config, Manifest, ModelSpec, Settings, hookimpl
from bedplate.plugin.experimental import Drafter
from support.checkpoints import VOCAB_SIZE
from support.simulated import card_witness

SPEC = ModelSpec(
    architecture="Fake",
    dtype="float32",
    vocab_size=4,
    hidden_size=1,
    intermediate_size=1,
    max_positions=200,
    layers=(),
    norm_eps=0,
    activation="silu",
)
GREEDY = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
REPEATING = SamplingParams(max_tokens=40, logit_bias={7: 1000})


class Guessing(Drafter):
    def __init__(self, guess):
        self._guess = guess
        self._token_ids = []

    def propose(self, new_token_ids, limit, min_chance):
        self._token_ids += new_token_ids
        return self._guess(self._token_ids, limit)


class GuessingPlugin:
    """Its drafters call `guess` with their whole sequence and the limit."""

    manifest = Manifest(contract=1, name="guessing")

    def __init__(self, guess):
        self._guess = guess

    @hookimpl
    def bedplate_drafter(self):
        return lambda: Guessing(self._guess)


def knowing(sequences, random=None):
    """Return a guess that continues any of `sequences`, with mistakes if given `random`."""

    def guess(token_ids, limit):
        count = len(token_ids)
        draft = next((each[count:] for each in sequences if each[:count] == token_ids), [])
        if random is None:
            return draft
        draft = [*draft, 0, 0][: random.randint(0, 9)]
        return [random.randrange(4) if random.random() < 0.15 else token for token in draft]

    return guess


def sequences_of(outputs):
    return [o.prompt_token_ids + each.token_ids for o in outputs for each in o.completions]


class FakeEngine:
    """A scheduler, on a model whose logits depend on all that its cache holds of a sequence."""

    def __init__(self, num_blocks, guess=None, *, make_drafter=None, **settings):
        self.config = Config(model=SPEC, settings=Settings(**settings))
        make_drafter = partial(Guessing, guess) if guess else make_drafter
        speculator = make_drafter and Speculator(self.config, make_drafter)
        self._outputs = []
        self.scheduler = Scheduler(self.config, num_blocks, self._outputs, speculator=speculator)
        self._in_flight = []
        self.steps = []
        self._cache = {}

    def add(self, prompt, params, *, fails_at=None):
        """Return the request, and a list that gets its news and its processors' arguments."""
        rules = TokenRules(params, (), self.config.model.vocab_size)
        prompt_ids = penalised_in_prompt(params, prompt)
        request, log = Generation(prompt, params, params.max_tokens, rules, None), []
        request.is_streamed, request.send = True, lambda message: log.append(message[1])

        def process(generated, logits):
            log.append((list(generated), logits.tolist()))
            if len(generated) == fails_at:
                raise ValueError("enough")

        for index in range(params.n):
            sampler = Sampler(
                params, rules, prompt_ids=prompt_ids, processors=[process], seed=1, index=index
            )
            request.sequences.append(CompletionSequence(request, index, sampler, None, None))
        self.scheduler.add(request)
        return request, log

    def step(self):
        while step := self.scheduler.schedule():
            self._in_flight.append(self._run(step))
        if self._in_flight:
            self.scheduler.update(self._in_flight.pop(0))
        deliver(self._outputs)
        self._outputs.clear()

    def drain(self):
        for _ in range(20_000):
            self.step()
            if self.scheduler.is_idle:
                return self.scheduler.stats()
        raise AssertionError("it never finished")

    def _run(self, step):
        self.steps.append(step)
        size = self.config.settings.block_size
        assert len(step.token_ids) <= self.config.settings.max_num_batched_tokens
        assert len(step.rows) <= self.config.max_rows
        self._cache.update(zip(step.slots(size), step.token_ids, strict=True))
        contexts = []
        for cached, count, table in zip(
            step.cached_lens, step.query_lens, step.block_tables, strict=True
        ):
            assert cached + count <= self.config.max_model_len
            seen = [self._cache[table[i // size] * size + i % size] for i in range(cached + count)]
            contexts += (tuple(seen[: end + 1]) for end in range(cached, cached + count))
        draws = (Random(hash(contexts[row])) for row in step.rows)
        logits = [[draw.gauss(0, 2) for _ in range(4)] for draw in draws]
        return np.array(logits, np.float32).reshape(-1, 4)


def random_request(random, stems, max_len):
    prompt = random.choice(stems)[: random.randrange(1, max_len)]
    room = max_len - len(prompt)
    max_tokens = random.choice([room, random.randint(0, room)])
    return prompt, SamplingParams(
        max_tokens=max_tokens,
        min_tokens=random.randint(0, max_tokens),
        stop_token_ids=random.choice([[], [], [3]]),
        temperature=random.choice([0, 0.7]),
        top_p=random.choice([1, 0.8]),
        repetition_penalty=random.choice([1, 1.3]),
        frequency_penalty=random.choice([0, 0.1]),
        n=random.choice([1, 1, 3]),
        logprobs=random.choice([None, 2]),
        prompt_logprobs=random.choice([None, None, 0]),
    )


def comparable(log):
    """Siblings may take other turns, and a prompt may find more or less of itself cached."""
    *rest, last = log
    end = repr(last) if isinstance(last, Exception) else replace(last, num_cached_tokens=0)
    return sorted(map(repr, rest)), end


@pytest.mark.parametrize("seed", range(100))
def test_callers_and_processors_see_just_what_plain_decoding_shows_them(seed):
    random = Random(seed)
    block_size, max_len = random.choice([1, 3, 4, 16]), random.choice([12, 30, 90])
    is_chunked = random.random() < 0.75
    num_blocks = -(-max_len // block_size) * random.choice([1, 2, 5])
    settings = {
        "block_size": block_size,
        "max_model_len": max_len,
        "max_num_seqs": random.choice([1, 3, 64]),
        "max_num_batched_tokens": random.choice([5, 17, 200] if is_chunked else [max_len, 200]),
        "enable_chunked_prefill": is_chunked,
        "enable_prefix_caching": random.random() < 0.8,
    }
    plain = FakeEngine(num_blocks, **settings)
    known, cases = [random.choices(range(4), k=max_len)], []
    for _ in range(10):
        prompt, params = random_request(random, known, max_len)
        fails_at = random.randrange(8) if params.n == 1 and random.random() < 0.2 else None
        _, log = plain.add(prompt, params, fails_at=fails_at)
        plain.drain()
        cases.append((prompt, params, fails_at, log))
        if not isinstance(log[-1], Exception):
            known += sequences_of(log[-1:])

    stages = 1 + seed % 3
    ours = FakeEngine(
        num_blocks, knowing(known[::-1], random), pipeline_parallel_size=stages, **settings
    )
    logs = []
    for prompt, params, fails_at, _ in cases:
        logs.append(ours.add(prompt, params, fails_at=fails_at)[1])
        victim, _ = ours.add(*random_request(random, known, max_len))
        for _ in range(random.randrange(6)):
            ours.step()
        ours.scheduler.abort(victim)
    stats = ours.drain()

    assert [comparable(log) for log in logs] == [comparable(log) for *_, log in cases]
    assert stats.used_blocks == 0
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


def test_a_block_of_accepted_guesses_is_reused_and_one_of_rejected_guesses_is_not():
    params = SamplingParams(max_tokens=12, temperature=0)
    plain = FakeEngine(100, block_size=4)
    _, log = plain.add([1], params)
    plain.drain()
    (right,) = sequences_of(log[-1:])
    wrong = [*right[:6], *((token + 1) % 4 for token in right[6:])]

    ours = FakeEngine(100, knowing([wrong]), block_size=4)
    ours.add([1], params)
    assert ours.drain().accepted_tokens == 5  # A prompt of one token has a draft at once.
    logs = [ours.add(prompt, params)[1] for prompt in (right, wrong)]
    ours.drain()
    assert [log[-1].num_cached_tokens for log in logs] == [12, 4]


def test_drafts_take_only_spare_blocks_and_give_them_back():
    def run(guess):
        engine = FakeEngine(12, guess, block_size=4, enable_prefix_caching=False)
        for token in range(3):
            engine.add([token], SamplingParams(max_tokens=16, logit_bias={0: 1000}))
        return engine.drain()

    stats = run(lambda token_ids, limit: [1] * limit)
    assert stats.drafted_tokens > 100
    assert replace(stats, drafted_tokens=0) == run(None)
    assert stats.preemptions == 0


def test_drafts_share_the_rows_that_a_step_may_have():
    engine = FakeEngine(100, lambda token_ids, limit: [1] * min(limit, 50), max_num_seqs=4)
    for token in range(3):
        engine.add([token], SamplingParams(max_tokens=100))
    engine.step()
    assert engine.steps[0].query_lens == [51, 12, 1]


def test_a_larger_batch_asks_for_surer_guesses_and_in_the_end_for_none():
    def chances_asked(batch_size):
        class Recording(Drafter):
            def propose(self, new_token_ids, limit, min_chance):
                asked.add(min_chance)
                return []

        asked, engine = set(), FakeEngine(100, make_drafter=Recording)
        for _ in range(batch_size):
            engine.add([1], GREEDY)
        engine.step()
        return sorted(asked)

    (alone,), (few,), (many,) = map(chances_asked, (1, 4, 32))
    assert 0 < alone < few < many < 1
    assert chances_asked(33) == []


@pytest.mark.parametrize("seed", range(3))
def test_text_and_stop_strings_are_bit_for_bit_the_same_on_the_cpu(tiny, seed):
    random = Random(seed)
    settings = {"device": "cpu", "max_model_len": 64, "max_num_batched_tokens": 24}
    prompts = [random.choices(range(3, VOCAB_SIZE), k=random.randint(1, 30)) for _ in range(8)]
    values = [
        {"temperature": index % 2, "seed": index, "n": 1 + index % 3, "logprobs": 2}
        for index in range(8)
    ]
    with Engine(tiny, **settings) as plain:
        whole = plain.generate(prompts, [SamplingParams(**each) for each in values])
        for each, output in zip(values[:6], whole, strict=False):
            start = len(output.text) // 2
            each |= {"stop": output.text[start : start + 3] or None, "min_tokens": 3}
        params = [SamplingParams(**each) for each in values]
        expected = plain.generate(prompts, params)
        deltas = list(plain.stream(prompts[0], params[0]))
    assert {output.finish_reason for output in expected} == {"stop", "length"}

    plugin = GuessingPlugin(knowing(sequences_of(whole), random))
    with Engine(tiny, plugins=[plugin], speculative="guessing", **settings) as engine:
        outputs = engine.generate(prompts, params)
        assert [each.completions for each in outputs] == [each.completions for each in expected]
        assert list(engine.stream(prompts[0], params[0])) == deltas
        assert engine.stats().accepted_tokens > 20


def test_ngram_saves_steps_and_counts_its_guesses(start, observer, monkeypatch):
    monkeypatch.setenv("BEDPLATE_SPECULATIVE", "ngram")
    engine = start(options={"ngram.max_draft": 5})
    (output,) = engine.generate([5, 6], REPEATING)
    stats = engine.stats()
    assert output.token_ids == [7] * 40
    assert max(len(step.rows) for step in observer.steps) == 6
    assert stats.drafted_tokens == stats.accepted_tokens == 40 - len(observer.steps) > 25
    assert stats.generated_tokens == 40


def test_only_the_named_drafter_is_used(start, plugins):
    plugins.append(GuessingPlugin(lambda token_ids, limit: [9]))
    counts = []
    for name in (None, "guessing", "ngram"):
        engine = start(speculative=name)
        engine.generate([5, 6], REPEATING)
        counts.append((engine.stats().drafted_tokens > 0, engine.stats().accepted_tokens > 0))
    assert counts == [(False, False), (True, False), (True, True)]


@pytest.mark.parametrize(
    ("guess", "complaint"),
    [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *_: sys.exit("no licence"), "no licence"),
        (lambda *_: None, "not iterable"),
        (lambda *_: [5, VOCAB_SIZE], f"holds {VOCAB_SIZE}"),
        (lambda *_: [-1], "holds -1"),
        (lambda *_: [1.0], "holds 1.0"),
        (lambda *_: "text", "holds 't'"),
    ],
)
def test_a_faulty_drafter_harms_no_request(start, plugins, engine, warnings, guess, complaint):
    plugins.append(GuessingPlugin(guess))
    prompts = [[5, 6], [7]]
    outputs = start(speculative="guessing").generate(prompts, GREEDY)
    assert sequences_of(outputs) == sequences_of(engine.generate(prompts, GREEDY))
    (warning,) = warnings
    assert "'guessing' failed" in warning
    assert complaint in warning


@pytest.mark.parametrize("draft", [np.full(500, 7), itertools.repeat(7)])
def test_a_draft_that_is_too_long_is_cut(start, plugins, observer, draft):
    plugins.append(GuessingPlugin(lambda *_: draft))
    (output,) = start(speculative="guessing").generate([5, 6], REPEATING)
    assert output.token_ids == [7] * 40
    assert [step.query_lens for step in observer.steps] == [[2], [39]]


def test_nan_in_the_row_of_a_rejected_guess_is_never_read(start, plugins, observer):
    plugins.append(GuessingPlugin(lambda *_: [9]))
    engine = start(speculative="guessing")
    observer.on_step = lambda step, logits: logits[1:].fill_(np.nan)
    assert engine.generate([5, 6], REPEATING)[0].token_ids == [7] * 40
    with pytest.raises(EngineError, match="logit of nan"):
        engine.generate([5, 6], SamplingParams(max_tokens=9, logit_bias={9: 1000}))
    assert engine.stats().used_blocks == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"speculative": "n-gram"}, "No drafter named 'n-gram'.*Did you mean 'ngram'"),
        ({"speculative": "observer"}, "No drafter named 'observer'.*Choose from: draft, ngram"),
        ({"speculative": "ngram", "disabled_plugins": "ngram"}, "installed and enabled"),
        ({"options": {"ngram.max_draft": 4}}, "not in use. Set speculative='ngram'"),
        ({"speculative": "ngram", "options": {"ngram.max_draft": 0}}, "ngram.max_draft=0"),
        ({"speculative": "ngram", "options": {"ngram.min_match": 9}}, "above ngram.max_match=3"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_looked_for(start, settings, message):
    with pytest.raises(SettingsError, match=message):
        start("/no/such/model", **settings)


@pytest.mark.parametrize("answer", [None, "text"])
def test_a_plugin_that_supplies_no_drafter_fails_the_start(start, plugins, answer):
    class Idle:
        @hookimpl
        def bedplate_drafter(self):
            return answer

    plugins.append(Idle())
    with pytest.raises(PluginError, match=f"'Idle' answered bedplate_drafter with {answer!r}"):
        start(speculative="Idle")


def test_drafts_compile_nothing_on_a_device_with_buckets(llama):
    options = {
        "hpu.mode": "lazy",
        "hpu.prompt_query_min": 32,
        "hpu.prompt_query_step": 32,
        "hpu.prompt_context_step": 8,
        "hpu.decode_batch_step": 8,
        "hpu.decode_blocks_step": 48,
        "simulator.memory": "64MiB",
    }
    with Engine(
        llama,
        device="hpu",
        simulate=True,
        speculative="ngram",
        options=options,
        plugins=[card_witness()],
        max_model_len=64,
        max_num_batched_tokens=32,
        max_num_seqs=4,
        block_size=8,
    ) as engine:
        warm = engine.stats().counters["card"]
        outputs = engine.generate([[5, 6], [7] * 20, [8, 7, 7, 9]], REPEATING)
        stats = engine.stats()
    assert [output.token_ids for output in outputs] == [[7] * 40] * 3
    assert stats.accepted_tokens > 50
    assert stats.counters["card"] == warm > 0
