"""Whole models on the kernels, against transformers in float32."""

import functools

import pytest
import torch

from bedplate import Engine
from benchmarks.models import SMALL, text_tokens
from benchmarks.quality import KL_TOKENS
from support.checkpoints import FAMILIES, make_checkpoint
from support.marks import slow
from support.oracle import mean_kl, oracle_logits, prose_tokens

TOKENS = [(37 * i + i * i) % 300 for i in range(200)]


@pytest.mark.parametrize(
    "model", ["HuggingFaceTB/SmolLM2-135M-Instruct", slow("openai-community/gpt2")]
)
def test_real_models_at_default_settings(model):
    token_ids = prose_tokens(model, 512)
    with Engine(model, device="cpu") as engine:
        divergence = mean_kl(oracle_logits(model, token_ids), engine.logits(token_ids))
    print(f"\n{model}: mean KL {divergence:.1e}")  # the figure in docs/performance.md
    assert divergence < 0.0002


@pytest.mark.slow
def test_quantised_weights_are_no_worse_than_those_of_llama_cpp():
    token_ids = text_tokens(SMALL)[:KL_TOKENS]
    expected = oracle_logits(SMALL, token_ids)
    # What Q8_0 and Q4_0 give on these tokens, in `benchmarks.compare`.
    for quantization, most_kl in {"int8": 0.0037, "int4": 0.21}.items():
        with Engine(SMALL, device="cpu", quantization=quantization) as engine:
            assert mean_kl(expected, engine.logits(token_ids)) < most_kl


@pytest.fixture(scope="module")
def checkpoint_and_logits(tmp_path_factory):
    @functools.cache
    def make(family, dtype):
        # No size is a multiple of a strip.
        sizes = (
            {"n_embd": 72} if family == "gpt2" else {"hidden_size": 72, "intermediate_size": 100}
        )
        folder = make_checkpoint(tmp_path_factory.mktemp(family), family, dtype=dtype, **sizes)
        return folder, oracle_logits(folder, TOKENS)

    return make


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_float32(checkpoint_and_logits, family, level):
    folder, expected = checkpoint_and_logits(family, "float32")
    with Engine(folder, device="cpu", options={"cpu.kernels": level}) as engine:
        torch.testing.assert_close(engine.logits(TOKENS), expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_at_16_bits(checkpoint_and_logits, family, dtype, level):
    folder, expected = checkpoint_and_logits(family, dtype)
    with Engine(folder, device="cpu", options={"cpu.kernels": level}) as engine:
        assert mean_kl(expected, engine.logits(TOKENS)) < 0.00002
