"""Architectures give transformers' logits through the fallback, in the way that suits each."""

import pytest

from bedplate import Engine, SamplingParams
from fallback.architectures import MODEL_TYPES
from fallback.sweep import DOCS, MOST_KL, WAYS, judge, try_architecture, way_of
from support.oracle import mean_kl, oracle_logits, prose_tokens

SAMPLE = {
    "starcoder2": "traced",  # layer norms and biases
    "olmo3": "traced",  # windows, with a RoPE for each kind of layer
    "gpt_oss": "paged",  # sinks, and experts with their own gating
    "glm4_moe_lite": "paged",  # values unlike keys in size, and experts stored one by one
    "deepseek_v4": "stateful",  # compressed attention, and a table of integers
    "mamba": "stateful",
    "roberta": "recomputed",  # Its cache numbers the tokens after padding differently.
}


@pytest.mark.parametrize(("model_type", "way"), SAMPLE.items())
def test_a_sample_matches_transformers(tiny, model_type, way):
    outcome = judge(*tiny(model_type))
    assert outcome.verdict == way, outcome
    assert outcome.divergence < 1e-8


def documented_verdict(model_type):
    lines = DOCS.read_text(encoding="utf-8").split("<!-- sweep -->")[1].splitlines()
    label = next(line for line in lines if f"`{model_type}`" in line).split("|")[1].strip()
    return {"Refused": "refused"}.get(label) or next((x for x in WAYS if x in label), "unrunnable")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_architecture_fares_as_the_docs_say(tmp_path, model_type):
    outcome = try_architecture(model_type, tmp_path)
    assert outcome.verdict == documented_verdict(model_type), outcome


def test_the_docs_have_nine_in_ten_architectures_matching():
    verdicts = [documented_verdict(model_type) for model_type in MODEL_TYPES]
    num_matches = sum(verdict in WAYS for verdict in verdicts)
    assert num_matches >= 0.9 * (len(verdicts) - verdicts.count("unrunnable"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "way"),
    [
        ("EleutherAI/pythia-70m", {}, "paged"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"transformers.force": True}, "traced"),
    ],
)
def test_a_real_model_matches_transformers(name, options, way):
    token_ids = prose_tokens(name, 160)
    expected = oracle_logits(name, token_ids)
    with Engine(name, dtype="float32", max_num_batched_tokens=37, options=options) as engine:
        assert way_of(engine) == way
        assert mean_kl(expected, engine.logits(token_ids)) < MOST_KL
        [output] = engine.generate([token_ids[:50]], SamplingParams(max_tokens=1, temperature=0))
    assert output.token_ids == [expected[49].argmax()]
