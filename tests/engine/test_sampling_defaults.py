"""A checkpoint's `generation_config.json` fills in what a request leaves out."""

import json
import shutil

import pytest
import torch
import transformers
from loguru import logger

from bedplate import SamplingParams
from bedplate.engine.generation_config import read_sampling_defaults

PROMPT = [5, 6, 7, 8]
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
SHIPPED = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.02, "repetition_penalty": 1.3}


@pytest.fixture
def shipping(tiny, tmp_path):
    def shipping(**config):
        folder = shutil.copytree(tiny, tmp_path / "model")
        (folder / "generation_config.json").write_text(json.dumps(config))
        return folder

    return shipping


def seeded(**params):
    return SamplingParams(max_tokens=24, seed=1, ignore_eos=True, **params)


def tokens(engine, params):
    return engine.generate(PROMPT, params)[0].token_ids


def test_defaults_fill_in_only_what_is_left_out(start, shipping, engine):
    ours = start(shipping(do_sample=True, **SHIPPED))
    expected = tokens(engine, seeded(**SHIPPED))
    assert expected != tokens(engine, seeded())
    assert ours.plan.sampling_defaults == SHIPPED
    assert tokens(ours, seeded()) == tokens(ours, seeded(temperature=None)) == expected
    assert [delta.token_ids[0] for delta in ours.stream(PROMPT, seeded())] == expected
    assert tokens(ours, seeded().model_copy(update={"n": 1})) == expected

    plain = tokens(engine, seeded())
    assert tokens(ours, seeded(**NEUTRAL)) == plain
    assert tokens(ours, seeded().model_copy(update=NEUTRAL)) == plain
    assert tokens(ours, seeded(**NEUTRAL).model_copy(update={"n": 1})) == plain
    mixed = tokens(engine, seeded(**SHIPPED | {"temperature": 1.0}))
    assert tokens(ours, seeded(temperature=1.0)) == mixed != expected


def test_without_sampling_the_answer_is_that_of_transformers(start, shipping):
    folder = shipping(do_sample=False, temperature=0.7, repetition_penalty=0.5)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = theirs.generate(torch.tensor([PROMPT]), max_new_tokens=24)[0, len(PROMPT) :]
    ours = start(folder)
    assert tokens(ours, seeded()) == expected.tolist() != tokens(ours, seeded(repetition_penalty=1))


def test_defaults_follow_a_swap_and_a_sharded_save(start, shipping, tiny, engine, tmp_path):
    ours = start(shipping(**SHIPPED))
    ours.save_sharded_state(tmp_path / "saved")
    for folder, defaults in [(tiny, {}), (tmp_path / "saved", SHIPPED)]:
        ours.load(folder)
        assert ours.plan.sampling_defaults == defaults
        assert tokens(ours, seeded()) == tokens(engine, seeded(**defaults))


@pytest.mark.parametrize(
    ("content", "expected", "warned_of"),
    [
        ('{"temperature": 0.6}', {"temperature": 0.6}, None),
        ('\ufeff{"top_k": 20.0,\r\n"top_p": null}', {"top_k": 20}, None),
        ('{"do_sample": false, "temperature": 0.6}', {"temperature": 0}, None),
        ('{"do_sample": true, "max_new_tokens": 5, "max_length": 20, "num_beams": 4}', {}, None),
        ('{"top_p": 0}', {"top_p": pytest.approx(0)}, None),
        ('{"temperature": -1, "top_k": 5}', {"top_k": 5}, "temperature=-1"),
        ('{"temperature": NaN}', {}, "temperature=nan"),
        ('{"top_p": false}', {}, "top_p=False"),
        ('{"repetition_penalty": [1]}', {}, "repetition_penalty=[1]"),
        ('{"do_sample": "no"}', {}, "do_sample"),
    ],
)
def test_odd_files(tmp_path, content, expected, warned_of):
    (tmp_path / "generation_config.json").write_text(content, encoding="utf-8")
    warnings = []
    logger.enable("bedplate")
    handler = logger.add(warnings.append, level="WARNING")
    try:
        assert read_sampling_defaults(tmp_path) == expected
    finally:
        logger.remove(handler)
        logger.disable("bedplate")
    assert len(warnings) == bool(warned_of)
    assert all(warned_of in each and "generation_config.json" in each for each in warnings)


def test_suppressed_tokens_are_never_sampled(start, shipping, engine):
    greedy = seeded(temperature=0)
    folder = shipping(suppress_tokens=[*tokens(engine, greedy)[:3], 10**6])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=24)[0, len(PROMPT) :].tolist()
    assert tokens(start(folder), greedy) == expected != tokens(engine, greedy)
