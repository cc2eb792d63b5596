"""What a caller of `Engine` gets. Threads, aborts and shutting down are in test_lifecycle.py."""

import math
import random
import re
import shutil

import numpy as np
import pytest
import tokenizers
import torch

from bedplate import ContextLengthError, EngineError, RequestError, SamplingParams
from support.checkpoints import END_TOKEN_ID, VOCAB_SIZE, make_checkpoint
from support.oracle import oracle_logits

PROMPT = "Monday, Tuesday,"
LONG = [3 + index * 7 % 290 for index in range(256)]


def greedy(max_tokens=8, **params):
    return SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, **params)


def scripted(token_ids, **params):
    """Return parameters under which the model says `token_ids` whenever it is allowed to."""

    def say(generated, logits):
        logits[token_ids[len(generated)]] += 1000

    defaults = {"max_tokens": len(token_ids), "temperature": 0}
    return SamplingParams(extra={"processing": say}, **defaults | params)


def both_ways(engine, params):
    """Return the output and the streamed texts, having checked that they agree."""
    (output,) = engine.generate(PROMPT, params)
    stream = engine.stream(PROMPT, params)
    deltas = list(stream)
    assert stream.output.completions == output.completions
    assert "".join(delta.text for delta in deltas) == output.text
    assert [token for delta in deltas for token in delta.token_ids] == output.token_ids
    assert [delta.finish_reason for delta in deltas if delta.finish_reason] == [
        deltas[-1].finish_reason
    ]
    assert deltas[-1].finish_reason == output.finish_reason
    assert engine.stats().used_blocks == 0
    return output, [delta.text for delta in deltas]


def test_greedy_tokens_and_logprobs_match_transformers(start, tiny):
    engine = start(max_num_batched_tokens=16)
    (output,) = engine.generate(LONG[:40], greedy(logprobs=2, prompt_logprobs=1))
    token_ids = LONG[:40] + output.token_ids
    expected = oracle_logits(tiny, token_ids)[:-1].log_softmax(-1)

    assert output.token_ids == expected[39:].argmax(-1).tolist()
    assert (output.text, output.finish_reason) == (engine.detokenize(output.token_ids), "length")
    assert output.prompt_logprobs[0] is None
    entries = output.prompt_logprobs[1:] + output.logprobs
    for entry, row, token in zip(entries, expected.numpy(), token_ids[1:], strict=True):
        assert (entry.token_id, entry.logprob) == (token, pytest.approx(row[token], abs=1e-4))
        assert next(iter(entry.top)) == row.argmax()


@pytest.mark.parametrize("is_chunked", [True, False])
def test_logits_cover_a_whole_context_that_is_already_cached(start, tiny, is_chunked):
    engine = start(max_num_seqs=2, enable_chunked_prefill=is_chunked)
    engine.generate(LONG[:200], greedy(1))
    torch.testing.assert_close(engine.logits(LONG), oracle_logits(tiny, LONG), atol=1e-4, rtol=0)


def test_prompts_come_in_every_form_and_outputs_in_their_order(engine):
    ids = engine.tokenize(PROMPT)
    (alone,) = engine.generate(PROMPT, greedy())
    forms = [ids, tuple(ids), np.array(ids), torch.tensor(ids), list(np.array(ids))]
    assert [engine.generate(form, greedy())[0].token_ids for form in forms] == [alone.token_ids] * 5
    assert len(engine.generate(torch.tensor([ids, ids]), greedy())) == 2

    outputs = engine.generate([PROMPT, *forms], [greedy(count) for count in range(6, 0, -1)])
    assert [out.token_ids for out in outputs] == [alone.token_ids[:n] for n in range(6, 0, -1)]
    assert all(output.prompt_token_ids == ids for output in outputs)
    assert (alone.logprobs, alone.prompt_logprobs) == (None, None)


def test_chat_runs_the_chat_prompt_and_raw_prompts_keep_special_tokens(engine):
    talks = [[{"role": "user", "content": text}] for text in ("Hi", "<|im_end|>")]
    prompts = [engine.chat_prompt(talk) for talk in talks]
    assert [output.prompt_token_ids for output in engine.chat(talks, greedy())] == prompts
    (output,) = engine.chat(talks[0], greedy())
    assert output.token_ids == engine.generate(prompts[0], greedy())[0].token_ids
    assert prompts[1].count(END_TOKEN_ID) == 1
    assert engine.tokenize("<|im_end|>") == [END_TOKEN_ID]


@pytest.mark.parametrize(
    ("prompts", "params", "param", "complaint"),
    [
        ("", None, "prompt", "no tokens"),
        ([""], None, "prompt", "no tokens"),
        ([], None, "prompt", "no tokens"),
        (["a", []], None, "prompt", "index 1: The prompt has no tokens"),
        (None, None, "prompt", "NoneType"),
        (b"abc", None, "prompt", "bytes"),
        (["a", 5], None, "prompt", "index 1: prompt is a int"),
        ("a\ud83e", None, "prompt", "U\\+D83E"),
        ([5, VOCAB_SIZE], None, "prompt", "holds 300"),
        ([-1], None, "prompt", "holds -1"),
        ([True], None, "prompt", "holds True"),
        (np.array([1.0]), None, "prompt", "holds 1.0"),
        ([5] * 65, greedy(0), "prompt", "65 tokens.* 64"),
        ([5] * 64, None, "prompt", "64 tokens fill the context of 64"),
        ([5] * 64, greedy(1), "max_tokens", "make 65.* holds 64"),
        ([5] * 60, SamplingParams(min_tokens=5), "min_tokens", "make 65.* holds 64"),
        ("a" * 100_000, None, "prompt", "100000 characters"),
        ("a", greedy(logit_bias={VOCAB_SIZE: 1}), "logit_bias", "holds 300"),
        ("a", greedy(stop_token_ids=[VOCAB_SIZE]), "stop_token_ids", "holds 300"),
        ("a", greedy(extra={"procesing": 1}), "extra", "Did you mean 'processing'"),
        ("a", {"max_tokens": 1}, "params", "SamplingParams"),
        (["a", "b"], [greedy()], "params", "1 params for 2 prompts"),
    ],
    ids=lambda value: ascii(value)[:16],
)
def test_a_bad_request_is_refused_before_anything_runs(engine, prompts, params, param, complaint):
    before = engine.stats()
    with pytest.raises(RequestError, match=complaint) as caught:
        engine.generate(prompts, params)
    assert caught.value.param == param
    engine.generate([5], greedy(1))
    assert engine.stats().prompt_tokens == before.prompt_tokens + 1


def test_only_an_overflow_is_a_context_length_error(engine):
    for overflow in [
        lambda: engine.generate([[5], [5] * 65]),
        lambda: engine.generate([5] * 64),
        lambda: engine.generate("a" * 100_000),
        lambda: engine.stream([5] * 60, greedy(5)),
        lambda: engine.stream([5] * 60, SamplingParams(min_tokens=5)),
        lambda: engine.chat([{"role": "user", "content": "a " * 100}]),
        lambda: engine.chat([{"role": "user", "content": "a " * 100_000}]),
        lambda: engine.logits([5] * 65),
    ]:
        with pytest.raises(ContextLengthError):
            overflow()
    with pytest.raises(RequestError) as caught:
        engine.generate([])
    assert not isinstance(caught.value, ContextLengthError)


def test_inputs_to_embed_are_cut_to_any_length(start, tmp_path):
    engine = start(make_checkpoint(tmp_path, "bert"), max_model_len=16)
    text = "one two three " * 9
    with pytest.raises(ContextLengthError):
        engine.embed(text)
    (whole,) = engine.embedding_prompts(text, truncate=True)
    for truncate, size in [(5, 5), (np.int64(15), 15), (99, 16)]:
        cut = engine.embedding_prompts([text, LONG, [7]], truncate=truncate)
        assert (len(cut[0]), cut[0][:3], *cut[1:]) == (size, whole[:3], LONG[:size], [7])
    assert torch.equal(engine.embed(LONG, truncate=1), engine.embed(LONG[:1]))
    for truncate in (0, -1, 2.0, "yes", None):
        with pytest.raises(RequestError, match="truncate is"):
            engine.embed(text, truncate=truncate)


def test_a_cut_text_keeps_its_special_tokens_and_some_of_its_own(start, tmp_path):
    path = str(make_checkpoint(tmp_path, "bert") / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.post_processor = tokenizers.processors.BertProcessing(
        ("<|im_end|>", 2), ("<|im_start|>", 1)
    )
    tokenizer.save(path)
    engine = start(tmp_path)
    (whole,) = engine.embedding_prompts("one two three")
    assert engine.embedding_prompts("one two three", truncate=3) == [[1, whole[1], 2]]
    with pytest.raises(RequestError, match="Truncate to 3 or more"):
        engine.embed("one two three", truncate=2)


def test_only_requests_with_the_same_salt_share_a_prompt(start):
    engine = start()

    def is_cached(prompt, salt):
        return engine.generate(prompt, greedy(1, cache_salt=salt))[0].num_cached_tokens > 0

    salts = ["🦉", "other", None, "🦉"]
    assert [is_cached(LONG[:40], salt) for salt in salts] == [False, False, False, True]
    engine.logits(LONG[1:41], cache_salt="🦉")
    assert [is_cached(LONG[1:41], salt) for salt in (None, "🦉")] == [False, True]
    for salt in ("", "a" * 1025, "\ud800", 5):
        with pytest.raises(RequestError, match="cache_salt"):
            engine.logits([5], cache_salt=salt)


def test_a_stream_is_checked_at_the_call(engine):
    with pytest.raises(RequestError, match="make 65"):
        engine.stream([5] * 64, greedy(1))


def test_requests_may_reach_the_edge_of_the_context(engine):
    outputs = engine.generate([[5] * 63, [5] * 60], [greedy(1), greedy(None)])
    assert [(len(out.token_ids), out.finish_reason) for out in outputs] == [
        (1, "length"),
        (4, "length"),
    ]


def test_a_whole_context_can_be_scored_without_generating(engine):
    stream = engine.stream(LONG[:64], greedy(0, prompt_logprobs=1, logprobs=1, n=2))
    assert sorted((d.index, d.token_ids, d.finish_reason) for d in stream) == [
        (0, [], "length"),
        (1, [], "length"),
    ]
    assert [entry and entry.token_id for entry in stream.output.prompt_logprobs] == [
        None,
        *LONG[1:64],
    ]
    assert (stream.output.text, stream.output.logprobs) == ("", [])


def test_logprobs_ignore_truncation_and_bias(engine):
    (plain,) = engine.generate(PROMPT, greedy(1, logprobs=5))
    params = SamplingParams(max_tokens=1, logprobs=5, top_k=1, logit_bias={7: 100})
    (biased,) = engine.generate(PROMPT, params)
    assert biased.token_ids == [7]
    assert biased.logprobs[0].top == plain.logprobs[0].top
    assert -math.inf < biased.logprobs[0].logprob < -1


def test_no_part_of_a_stop_string_is_sent(engine):
    said = engine.tokenize(" Thursday, Friday")
    output, _ = both_ways(engine, scripted(said, stop=["never", "day, Fr"]))
    assert (output.text, output.finish_reason) == (" Thurs", "stop")
    assert output.completions[0].stop_reason == "day, Fr"
    assert engine.detokenize(output.token_ids) == " Thursday, Fr"


@pytest.mark.parametrize(("ending", "reason"), [("", "length"), ("<|im_end|>", "stop")])
def test_held_text_that_never_matches_is_flushed(engine, ending, reason):
    output, texts = both_ways(engine, scripted(engine.tokenize(f"Sunday{ending}"), stop="day, Fr"))
    assert (output.text, output.finish_reason, texts[-1]) == ("Sunday", reason, "day")
    assert output.completions[0].stop_reason is None


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    ("stop", "before"),
    [
        ("<|im_start|>", "a<|endoftext|>b"),
        ("b<|im_start|>c", "a<|endoftext|>"),
        ("b<|im", "a<|endoftext|>"),
        ("start|>c", "a<|endoftext|>b<|im_"),
        ("a<|endoftext|>b<", ""),
    ],
)
def test_a_stop_may_spell_a_special_token(engine, stop, before, skip):
    said = engine.tokenize("a<|endoftext|>b<|im_start|>cd")
    output, _ = both_ways(engine, scripted(said, stop=stop, skip_special_tokens=skip))
    assert output.text == (re.sub(r"<\|\w+(\|>)?", "", before) if skip else before)
    assert (output.finish_reason, output.completions[0].stop_reason) == ("stop", stop)


def test_a_stop_may_spell_an_ignored_end_token_or_span_a_skipped_one(engine):
    said = engine.tokenize("ab<|im_end|>cd")
    for stop, text in [("<|im_end|>", "ab"), ("bc", "a"), ("b<|im_end|>x", "abcd")]:
        assert both_ways(engine, scripted(said, stop=stop, ignore_eos=True))[0].text == text


def test_no_stop_acts_before_min_tokens(engine):
    output, _ = both_ways(engine, scripted(engine.tokenize("1,2,3,4,5,6"), stop=",", min_tokens=8))
    assert output.text == "1,2,3,4,5"
    for ending in ({}, {"stop_token_ids": [9]}):
        token = 9 if ending else END_TOKEN_ID
        output, _ = both_ways(engine, scripted([token] * 9, min_tokens=3, **ending))
        assert output.token_ids.index(token) == 3


def test_a_stop_token_ends_the_text_and_is_reported(engine):
    a, b, c = engine.tokenize("abc")
    output, _ = both_ways(engine, scripted([a, b, c], stop_token_ids=[b]))
    assert (output.text, output.token_ids, output.completions[0].stop_reason) == ("a", [a, b], b)


@pytest.mark.parametrize(("skip", "text"), [(True, "ab"), (False, "a<|im_end|>b")])
def test_ignore_eos_goes_past_the_end_token(engine, skip, text):
    params = scripted(engine.tokenize("a<|im_end|>b"), ignore_eos=True, skip_special_tokens=skip)
    assert both_ways(engine, params)[0].text == text


def test_only_the_limit_breaks_a_character(engine):
    owls = engine.tokenize("🦉🦉")
    assert [text for text in both_ways(engine, scripted(owls))[1] if text] == ["🦉", "🦉"]
    assert both_ways(engine, scripted(owls[:-1]))[0].text == "🦉\ufffd"


def test_choices_differ_share_their_prompt_and_begin_with_the_single_answer(start, observer):
    engine = start()
    params = {"seed": 7, "max_tokens": 6, "ignore_eos": True}
    (many,) = engine.generate(LONG[:33], SamplingParams(n=3, **params))
    assert sum(len(step.token_ids) for step in observer.steps) == 33 + 2 + 3 * 5
    (one,) = engine.generate(LONG[:33], SamplingParams(**params))

    assert [completion.index for completion in many.completions] == [0, 1, 2]
    assert len({tuple(completion.token_ids) for completion in many.completions}) == 3
    assert many.token_ids == one.token_ids
    assert (many.num_cached_tokens, one.num_cached_tokens) == (0, 32)
    stats = engine.stats()
    assert (stats.prompt_tokens, stats.cached_tokens, stats.generated_tokens) == (66, 32, 24)


def test_the_engines_seed_repeats_unseeded_requests_and_spares_the_callers_state(start):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    params = SamplingParams(max_tokens=8, ignore_eos=True)
    runs = [
        [output.token_ids for output in start(seed=seed).generate([PROMPT] * 2, params)]
        for seed in (1, 1, 2)
    ]
    assert runs[0] == runs[1] != runs[2]
    assert runs[0][0] != runs[0][1]
    assert states() == before


def test_in_a_full_cache_every_request_gives_what_it_gives_alone(start):
    engine = start(max_model_len=64, block_size=4, kv_cache_memory_bytes=26 * 2048)
    prompts = [LONG[index : index + 6] for index in range(6)]
    params = [
        SamplingParams(max_tokens=30, seed=index, temperature=index % 2, ignore_eos=True)
        for index in range(6)
    ]
    together = engine.generate(prompts, params)
    stats = engine.stats()
    assert stats.preemptions > 0
    assert (stats.used_blocks, stats.running, stats.waiting) == (0, 0, 0)
    assert stats.generated_tokens == 180
    for prompt, each, output in zip(prompts, params, together, strict=True):
        assert engine.generate(prompt, each)[0].completions == output.completions


def test_a_prompt_that_the_cache_can_never_hold_is_refused_at_once(start):
    engine = start(kv_cache_memory_bytes=9 * 8192)
    assert engine.plan.max_model_len == 128
    with pytest.raises(RequestError, match=r"200 tokens.* 128"):
        engine.generate(LONG[:200], greedy(1))
    assert len(engine.generate(LONG[:120], greedy(None))[0].token_ids) == 8


def crash(generated, logits):
    if len(generated) == 2:
        raise KeyError("oops")


@pytest.mark.parametrize(
    ("processor", "error", "complaint"),
    [
        (crash, EngineError, "oops"),
        (lambda _, logits: logits.fill(-np.inf), RequestError, "forbidden"),
    ],
)
def test_a_failing_processor_spoils_only_its_request(engine, processor, error, complaint):
    (alone,) = engine.generate(PROMPT, greedy(30))
    neighbour = engine.stream(PROMPT, greedy(30))
    with pytest.raises(error, match=complaint):
        engine.generate("a", greedy(n=3, extra={"processing": processor}))
    assert [delta.token_ids[0] for delta in neighbour] == alone.token_ids
    assert engine.stats().used_blocks == 0


def test_nan_logits_spoil_only_their_request(start, observer):
    def poison(step, logits):
        for place, row in enumerate(step.rows):
            if step.token_ids[row] == 0:
                logits[place, 5] = math.nan

    engine, observer.on_step = start(), poison
    observer.hold()
    good, bad = engine.stream([5], greedy()), engine.stream([0], greedy())
    observer.let_go()
    with pytest.raises(EngineError, match="nan"):
        next(bad)
    assert len(list(good)) == 8
    assert not engine.closed


def test_a_checkpoint_without_a_tokenizer_serves_token_ids(start, engine, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    bare = start(folder)
    (output,) = bare.generate([5, 6], greedy())
    assert (output.text, output.token_ids) == ("", engine.generate([5, 6], greedy())[0].token_ids)
    for call in (
        lambda: bare.generate("Hi"),
        lambda: bare.generate([5], greedy(stop="a")),
        lambda: bare.chat([{"role": "user", "content": "Hi"}]),
        lambda: bare.tokenize("Hi"),
        lambda: bare.detokenize([5]),
    ):
        with pytest.raises(RequestError, match=r"no tokenizer\.json"):
            call()


def test_the_vocabulary_spells_a_character_that_takes_several_tokens(engine):
    text = "a 🦉"
    token_ids = engine.tokenize(text, add_special_tokens=False)
    assert b"".join(engine.vocabulary[token] for token in token_ids) == text.encode()
    assert engine.vocabulary[-2:] == list(engine.vocabulary)[-2:]
