import pickle

import numpy as np
import pytest
import torch

from bedplate import RequestError, SamplingParams


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", -1),
        ("max_tokens", True),
        ("max_tokens", 1.5),
        ("min_tokens", -1),
        ("temperature", -0.1),
        ("temperature", float("nan")),
        ("temperature", float("inf")),
        ("top_k", 0.5),
        ("top_k", -2),
        ("top_p", 0),
        ("top_p", 1.1),
        ("min_p", 1.1),
        ("seed", 2**64),
        ("seed", -(2**63) - 1),
        ("n", 0),
        ("n", 129),
        ("repetition_penalty", 0),
        ("presence_penalty", 2.1),
        ("frequency_penalty", -2.1),
        ("logit_bias", {-1: 1}),
        ("logit_bias", {1.0: 1}),
        ("logit_bias", {True: 1}),
        ("logit_bias", {1: float("inf")}),
        ("stop", ""),
        ("stop", ["a", ""]),
        ("stop", ["a"] * 65),
        ("stop", "a" * 1025),
        ("stop", "\ud800"),
        ("stop", [1]),
        ("stop_token_ids", [-1]),
        ("stop_token_ids", [2.0]),
        ("stop_token_ids", torch.tensor([True])),
        ("stop_token_ids", 5),
        ("logprobs", 129),
        ("logprobs", True),
        ("prompt_logprobs", -1),
        ("extra", [1]),
        ("best_of", None),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(RequestError, match=name) as caught:
        SamplingParams(**{name: value})
    assert caught.value.param == name


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(RequestError, match="Did you mean 'temperature'"):
        SamplingParams(temprature=0)


def test_min_tokens_may_not_exceed_max_tokens():
    with pytest.raises(RequestError, match="min_tokens=4 is above max_tokens=3"):
        SamplingParams(min_tokens=4, max_tokens=3)


def test_none_means_the_default_everywhere():
    assert SamplingParams(**dict.fromkeys(SamplingParams.model_fields)) == SamplingParams()


def test_common_spellings_are_accepted():
    params = SamplingParams(
        stop="end",
        stop_token_ids=torch.tensor([3, 4]),
        logit_bias={np.int64(5): 1, "6": np.float32(2)},
        max_tokens=np.int32(7),
        seed=2**64 - 1,
    )
    assert (params.stop, params.stop_token_ids, params.max_tokens) == (("end",), (3, 4), 7)
    assert params.logit_bias == {5: 1.0, 6: 2.0}
    assert pickle.loads(pickle.dumps(params)) == params
