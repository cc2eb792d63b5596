"""Windows that free their blocks, and snapshots of recurrent state, on whole engines."""

import pytest
import torch

from bedplate import Engine, SamplingParams
from support.checkpoints import make_checkpoint
from support.marks import slow
from support.oracle import oracle_logits
from support.reference_device import ReferenceDevice
from support.unaware import Unaware

TOKENS = torch.randint(3, 300, (8192,), generator=torch.Generator().manual_seed(1)).tolist()
SCORED = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True, logprobs=3)


def test_at_16_windows_five_layers_in_six_need_under_30_percent_of_the_cache(tmp_path):
    sizes = {"num_hidden_layers": 6, "sliding_window": 512, "max_position_embeddings": 8192}
    folder = make_checkpoint(tmp_path, "gemma3_text", layer_types=None, **sizes)
    prompt = TOKENS[: 8192 - SCORED.max_tokens]
    with Engine(folder, plugins=[Unaware()], max_num_seqs=1) as engine:
        whole_bytes, (expected,) = engine.plan.cache_bytes, engine.generate(prompt, SCORED)
    with Engine(folder, max_num_seqs=1, max_model_len=8192) as engine:
        print(f"\nThe cache is {engine.plan.cache_bytes / whole_bytes:.3f} of one without groups")
        assert engine.plan.cache_bytes < 0.3 * whole_bytes
        first, again = (engine.generate(prompt, SCORED)[0] for _ in range(2))
        assert first.logprobs == again.logprobs == expected.logprobs
        assert again.num_cached_tokens > len(prompt) - 64
        assert not engine.stats().preemptions


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((x, {}) for x in ("qwen3_5_text", "granitemoehybrid", "lfm2", "gemma4_text", "mistral")),
        ("qwen3_5_text", {"mamba_cache_dtype": "bfloat16"}),
        ("gpt_oss", {"kv_cache_dtype": "fp8", "speculative": "ngram"}),
        slow("qwen3_5_text", {"pipeline_parallel_size": 3}),
        slow("gemma3_text", {"pipeline_parallel_size": 3}),
    ],
    ids=str,
)
def test_a_second_turn_computes_only_what_is_new_with_the_same_bits(checkpoint, family, settings):
    with Engine(checkpoint(family), block_size=16, max_num_seqs=4, **settings) as engine:
        (first,) = engine.generate(TOKENS[:100], SCORED)
        turns = [
            [*TOKENS[:100], *first.token_ids, *TOKENS[200:220]],
            [*TOKENS[:94], *TOKENS[300:330]],  # The template has dropped the reply's opening.
        ]
        outputs = engine.generate(turns, SCORED)
        assert [output.num_cached_tokens for output in outputs] == [128, 80]
        engine.load(checkpoint(family), enable_prefix_caching=False, speculative=None)
        expected = engine.generate(turns, SCORED)
    assert [x.logprobs for x in outputs] == [x.logprobs for x in expected]


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_snapshots_work_in_the_plain_layout(checkpoint, family):
    with Engine(checkpoint(family), plugins=[ReferenceDevice()], max_num_seqs=4) as engine:
        engine.generate(TOKENS[:100], SCORED)
        (output,) = engine.generate(TOKENS[:120], SCORED)
    assert output.num_cached_tokens == 96
    expected = oracle_logits(checkpoint(family), TOKENS[:120])[-1].log_softmax(-1)
    assert output.logprobs[0].logprob == pytest.approx(expected.max().item(), abs=1e-4)


def test_without_snapshots_prefix_caching_is_off_and_the_plugin_is_named(checkpoint):
    with Engine(checkpoint("lfm2"), plugins=[Unaware()]) as engine:
        assert [engine.generate(TOKENS[:99], SCORED)[0].num_cached_tokens for _ in "ab"] == [0, 0]
        reasons = {change.setting: change.reason for change in engine.plan.adjustments}
        assert "unaware does not declare" in reasons["enable_prefix_caching"]


def test_by_default_many_conversations_keep_their_snapshots(checkpoint):
    prompts = [TOKENS[start : start + 70] for start in range(0, 2400, 100)]
    with Engine(checkpoint("lfm2"), block_size=16) as engine:
        turns = [engine.generate(prompt, SCORED)[0] for prompt in prompts]
        seconds = engine.generate([x.prompt_token_ids + x.token_ids for x in turns], SCORED)
    assert {output.num_cached_tokens for output in seconds} == {96}
