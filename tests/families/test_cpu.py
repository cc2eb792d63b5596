"""The same families, and the 8-bit cache, on the cpu device's own kernels."""

import pytest
import torch

from bedplate import Engine, OutOfMemoryError, SamplingParams, UnsupportedError
from bedplate_cpu import _native
from models.harness import TOKEN_IDS
from support.checkpoints import HYBRIDS, RICHER_FAMILIES, make_checkpoint
from support.oracle import mean_kl, oracle_logits, prose_tokens

PROMPTS = [TOKEN_IDS[start : start + 9 + start] for start in range(0, 40, 5)]
SCORED = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True, logprobs=3)
# Otherwise rounding swaps an expert for some token, and which one depends on the kernels.
EVERY_EXPERT = {
    "qwen3_5_text": {},
    "granitemoehybrid": {"num_experts_per_tok": 6},
    "qwen3_moe": {"num_experts_per_tok": 8},
    "deepseek_v2": {"num_experts_per_tok": 12, "topk_group": 4},
    "deepseek_v3": {"num_experts_per_tok": 12, "topk_group": 4},
}


def start(folder, options=None, **settings):
    return Engine(folder, device="cpu", options=options, **{"max_num_seqs": 8, **settings})


def answers(engine, prompts=PROMPTS):
    return [output.logprobs for output in engine.generate(prompts, SCORED)]


@pytest.mark.parametrize("level", _native.supported_levels())
@pytest.mark.parametrize("family", RICHER_FAMILIES)
def test_each_level_matches_transformers_in_one_native_call(checkpoint, family, level):
    folder = checkpoint(family)
    expected = oracle_logits(folder, TOKEN_IDS)
    for tokens in (2048, 13, 1):
        with start(folder, {"cpu.kernels": level}, max_num_batched_tokens=tokens) as engine:
            assert mean_kl(expected, engine.logits(TOKEN_IDS)) < 1e-8
            assert engine.plan.facts["graph"].endswith("one native call")


@pytest.mark.parametrize(
    "settings",
    [{}, {"quantization": "int8"}, {"quantization": "int4", "mamba_cache_dtype": "bfloat16"}],
    ids=str,
)
@pytest.mark.parametrize("family", RICHER_FAMILIES)
def test_neighbours_chunks_threads_and_preemption_change_no_bit(checkpoint, family, settings):
    folder = checkpoint(family, "bfloat16")
    with start(folder, {"cpu.threads": 1}, enforce_eager=True, **settings) as engine:
        alone = [answers(engine, [prompt])[0] for prompt in PROMPTS]
    settings = {**settings, "block_size": 16, "max_num_batched_tokens": 23}
    with start(folder, {"cpu.threads": 3}, **settings) as engine:
        assert answers(engine) == alone
        tight = engine.plan.cache_cost.total_bytes(9)
        engine.load(folder, kv_cache_memory_bytes=tight, max_model_len=128)
        assert answers(engine) == alone
        assert engine.stats().preemptions


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("family", RICHER_FAMILIES)
def test_quantised_weights_are_the_right_ones(tmp_path, family, quantization):
    """Random weights make large errors, but another seed's logits are many times further off."""
    folder = make_checkpoint(tmp_path, family, **EVERY_EXPERT[family])
    expected = oracle_logits(folder, TOKEN_IDS)
    with start(folder, quantization=quantization) as engine:
        divergence = mean_kl(expected, engine.logits(TOKEN_IDS))
    unrelated = mean_kl(expected, expected.roll(1, 0))
    assert 0 < divergence < unrelated * {"int8": 0.02, "int4": 0.25}[quantization]


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("family", [*RICHER_FAMILIES, "bert"])
def test_sleeping_swapping_and_saving(checkpoint, llama, tmp_path, family, quantization):
    folder = checkpoint(family, "bfloat16")
    with start(folder, quantization=quantization) as engine:

        def answer():
            return engine.embed(PROMPTS).tolist() if family == "bert" else answers(engine)

        before = answer()
        for level in (1, 2):
            engine.sleep(level)
            engine.wake()
            assert answer() == before
        engine.save_sharded_state(tmp_path / "saved")
        for model in (folder, tmp_path / "saved"):
            engine.load(llama)
            assert engine.tasks == {"generate"}
            engine.load(model)
            assert answer() == before


@pytest.mark.parametrize("family", HYBRIDS)
def test_recurrent_state_turns_speculation_off_with_a_reason(checkpoint, warnings, family):
    with start(checkpoint(family), speculative="ngram") as engine:
        engine.generate(TOKEN_IDS, SCORED)
        assert engine.stats().drafted_tokens == 0
    assert any("speculative" in line and "recurrent state" in line for line in warnings)


def test_state_is_budgeted_in_full(checkpoint):
    folder = checkpoint("qwen3_5_text")
    # Two layers, each with 3 × 192 inputs and 4 matrices of 12 × 36.
    values = 2 * (3 * 192 + 4 * 12 * 36) * (8 + 32 + 1)  # sequences, snapshots and scratch
    for dtype, size in [(None, 4), ("float16", 2)]:
        with start(folder, mamba_cache_dtype=dtype) as engine:
            cost = engine.plan.cache_cost
        assert cost.fixed_bytes - cost.bytes_per_block == values * size
    with pytest.raises(OutOfMemoryError, match=r"state of 8 sequences.*lower max_num_seqs"):
        start(folder, kv_cache_memory_bytes=cost.total_bytes(1))


def test_a_model_with_only_state_has_no_blocks_to_pay_for(tmp_path):
    folder = make_checkpoint(tmp_path, "granitemoehybrid", layer_types=["linear_attention"] * 3)
    with start(folder) as engine:
        assert engine.plan.cache_bytes == engine.plan.config.state_bytes
        assert mean_kl(oracle_logits(folder, TOKEN_IDS), engine.logits(TOKEN_IDS)) < 1e-8


def test_only_the_latent_is_cached(checkpoint):
    with start(checkpoint("deepseek_v3"), block_size=16) as engine:
        assert engine.plan.cache_cost.bytes_per_block == 2 * 16 * (24 + 8) * 4
    with pytest.raises(UnsupportedError, match=r"fp8.*latent attention"):
        start(checkpoint("deepseek_v3"), kv_cache_dtype="fp8")


def test_latent_attention_over_several_chunks_of_keys(tmp_path):
    folder = make_checkpoint(tmp_path, "deepseek_v3", max_position_embeddings=1024)
    tokens = TOKEN_IDS * 6
    with start(folder) as engine:
        logits = engine.logits(tokens)
        (output,) = engine.generate(tokens[:590], SamplingParams(max_tokens=1, logprobs=0))
    assert mean_kl(oracle_logits(folder, tokens), logits) < 1e-8
    wanted = logits[589].log_softmax(-1)[output.token_ids[0]].item()
    assert output.logprobs[0].logprob == pytest.approx(wanted, abs=1e-5)


@pytest.mark.slow
def test_an_fp8_cache_holds_nearly_twice_the_tokens_of_a_real_model():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens, blocks = prose_tokens(model, 600), []
    with start(model, kv_cache_memory_bytes="512MiB") as engine:
        blocks.append(engine.plan.num_blocks)
        engine.load(model, kv_cache_dtype="fp8")
        blocks.append(engine.plan.num_blocks)
        logits = engine.logits(tokens)
        engine.load(model, kv_cache_dtype="fp8", max_num_batched_tokens=37, block_size=16)
        assert torch.equal(engine.logits(tokens), logits)
    divergence = mean_kl(oracle_logits(model, tokens), logits)
    print(f"\nfp8 cache: {blocks[1] / blocks[0]:.2f} times the tokens, mean KL {divergence:.4f}")
    assert blocks[1] >= 1.9 * blocks[0]
    assert divergence < 0.02
