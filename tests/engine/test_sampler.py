import math
from random import Random

import numpy as np
import pytest
import torch
import transformers

from bedplate import EngineError, RequestError, SamplingParams
from bedplate.engine.sampler import Sampler, penalised_in_prompt, pick, score, weigh
from bedplate.engine.stops import TokenRules

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def floats(*values):
    return np.array(values, np.float32)


def random_logits(seed, size=1000):
    return np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)


def sampler(*, prompt=(), ends=(), processors=(), seed=0, index=0, **params):
    params = SamplingParams(**params)
    return Sampler(
        params,
        TokenRules(params, ends, vocab_size=2**20),
        prompt_ids=penalised_in_prompt(params, prompt),
        processors=processors,
        seed=seed,
        index=index,
    )


def run(sampler, logits, count):
    generated = []
    for _ in range(count):
        generated.append(sampler.sample(logits, generated))
    return generated


def chances(logits, **params):
    ids, weights = weigh(logits, logits.max(), SamplingParams(**params))
    result = np.zeros(len(logits))
    result[slice(None) if ids is None else ids] = weights / weights.sum()
    return result


@pytest.mark.parametrize("seed", range(60))
def test_truncation_matches_transformers(seed):
    random = Random(seed)
    params = {
        "temperature": random.choice([0.3, 1.0, 2.5]),
        "min_p": random.choice([0.0, 0.01, 0.4]),
        "top_k": random.choice([2, 50, 10**6]),
        "top_p": random.choice([0.01, 0.5, 0.95, 1.0]),
    }
    logits = random_logits(seed)
    expected = torch.tensor(logits, dtype=torch.float64)[None]
    for warper in (
        transformers.TemperatureLogitsWarper(params["temperature"]),
        transformers.MinPLogitsWarper(params["min_p"]),
        transformers.TopKLogitsWarper(params["top_k"]),
        transformers.TopPLogitsWarper(params["top_p"]),
    ):
        expected = warper(None, expected)
    expected = expected[0].softmax(-1).numpy()
    np.testing.assert_allclose(chances(logits, **params), expected, rtol=1e-4, atol=1e-30)


def test_ties_go_to_the_lowest_ids():
    logits = floats(0, 1, 1, 1, 1)
    assert chances(logits, top_k=2).tolist() == [0, 0.5, 0.5, 0, 0]
    assert chances(logits, top_p=0.3).tolist() == [0, 0.5, 0.5, 0, 0]
    assert chances(np.zeros(7, np.float32), top_p=1e-300).tolist() == [1, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("seed", range(24))
def test_truncating_a_large_vocabulary_keeps_what_a_full_sort_would(seed):
    random = Random(seed)
    # Rounding makes ties, and a small spread makes a nucleus of most of the vocabulary.
    logits = (random_logits(seed, 50_257) * random.choice([0.1, 1, 3])).round(random.choice([0, 4]))
    logits[-1] = logits.max()
    order = np.argsort(-logits, kind="stable")
    top_k, top_p = random.choice([2, 50, 196, 197]), random.choice([0.3, 0.9, 0.99])
    assert np.array_equal(np.flatnonzero(chances(logits, top_k=top_k)), np.sort(order[:top_k]))

    weights = np.exp(logits - logits.max())
    running = weights[order].cumsum(dtype=np.float64)
    count = running.searchsorted(top_p * float(weights.sum())) + 1
    assert np.array_equal(np.flatnonzero(chances(logits, top_p=top_p)), np.sort(order[:count]))


def test_each_token_owns_exactly_its_share_of_the_draws():
    weights = np.zeros(1000, np.float32)
    shares = {3: 1, 255: 2, 256: 3, 900: 4}
    weights[list(shares)] = list(shares.values())
    drawn = [pick(weights, (step + 0.5) / 100) for step in range(100)]
    assert drawn == [token for token, share in shares.items() for _ in range(share * 10)]
    assert [pick(weights, 0.0), pick(weights, math.nextafter(1, 0))] == [3, 900]


def test_draws_follow_the_distribution():
    counts = np.bincount(run(sampler(top_k=3), np.log(floats(2, 0.5, 3, 5)), 4000))
    np.testing.assert_allclose(counts / 4000, [0.2, 0, 0.3, 0.5], atol=0.03)


def test_a_seed_and_an_index_name_one_stream():
    def draws(seed, index):
        return tuple(run(sampler(seed=seed, index=index), np.zeros(1000, np.float32), 8))

    assert draws(1, 0) == draws(1, 0)
    assert len({draws(seed, index) for seed in (-1, 0, 1, 2**63) for index in (0, 1)}) == 8


@pytest.mark.parametrize("temperature", [0, 5e-324, 1e-40, 1e-5])
def test_a_tiny_temperature_picks_the_likeliest(temperature):
    assert run(sampler(temperature=temperature), floats(-3e38, 3e38, 1), 5) == [1] * 5


def test_a_huge_temperature_keeps_forbidden_tokens_out():
    assert set(run(sampler(temperature=1e300), floats(0, -np.inf, 50), 100)) == {0, 2}


@pytest.mark.parametrize("repetition", [0.8, 1.0, 1.7])
def test_penalties_and_bias_match_their_definitions(repetition):
    logits, prompt, bias = random_logits(0, 12), [1, 5, 5, 7], {2: 4.0}
    expected = []
    for _ in range(40):
        row = torch.tensor(logits, dtype=torch.float64)
        row[2] += bias[2]
        penalise = transformers.RepetitionPenaltyLogitsProcessor(repetition)
        row = penalise(torch.tensor([prompt + expected]), row[None])[0]
        counts = torch.tensor([expected.count(token) for token in range(12)])
        expected.append(int((row - 0.7 * counts - 1.1 * (counts > 0)).argmax()))
    ours = sampler(
        prompt=prompt,
        temperature=0,
        logit_bias=bias,
        repetition_penalty=repetition,
        frequency_penalty=0.7,
        presence_penalty=1.1,
    )
    assert run(ours, logits, 40) == expected
    assert np.array_equal(logits, random_logits(0, 12))


@pytest.mark.parametrize("penalty", [5e-324, 1e308])
def test_an_extreme_penalty_neither_overflows_nor_allows_a_forbidden_token(penalty):
    ours = sampler(prompt=[0, 1, 2], repetition_penalty=penalty)
    assert set(run(ours, floats(-np.inf, -5, 5), 10)) <= {1, 2}


def test_end_tokens_wait_for_min_tokens():
    assert run(sampler(ends={1}, min_tokens=2, temperature=0), floats(1, 9, 0), 3) == [0, 0, 1]


def test_rows_that_give_no_token_are_errors():
    with pytest.raises(EngineError, match="logit of nan"):
        run(sampler(temperature=0), floats(9, np.nan), 1)
    with pytest.raises(RequestError, match="Every token is forbidden"):
        run(sampler(ends={0, 1}, min_tokens=1), floats(1, 2), 1)
    with pytest.raises(EngineError, match="logits processor wrote NaN"):
        run(sampler(processors=[lambda _, logits: logits.fill(np.nan)]), floats(1, 2), 1)


def test_logprobs_match_log_softmax():
    logits = random_logits(1)
    expected = torch.tensor(logits, dtype=torch.float64).log_softmax(-1)
    entry = score(logits, 17, 5)
    assert entry.logprob == pytest.approx(expected[17].item(), abs=1e-5)
    assert list(entry.top) == expected.topk(5).indices.tolist()
    assert list(entry.top.values()) == pytest.approx(expected.topk(5).values.tolist(), abs=1e-5)


def test_logprobs_are_finite_and_no_more_than_the_vocabulary():
    entry = score(floats(0, -np.inf), 1, 5)
    assert list(entry.top) == [0, 1]
    assert math.isfinite(entry.logprob)
