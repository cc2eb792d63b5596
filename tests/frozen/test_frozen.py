"""Plugins of the first release give right results, or are refused in plain words.

`bedplate_slate` is that release's tutorial, and `basalt` a foreign runtime for it. Never update
them. With each new feature, add a case here that uses it.
"""

from importlib import import_module
from pathlib import Path

import pytest
import torch

from bedplate import Engine, SamplingParams, UnsupportedError
from support.checkpoints import FAMILIES, RICHER_FAMILIES, make_checkpoint
from support.marks import slow
from support.oracle import mean_kl, oracle_logits

PROMPT = [(7 * i + i * i) % 290 + 3 for i in range(40)]
SMALL = {
    "dtype": "float32",
    "max_model_len": 64,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": "4MiB",
}
YARN = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 500}
ATTENTION_ONLY = {*FAMILIES, "qwen3_moe"}


@pytest.fixture(params=["bedplate_slate.hooks", "basalt"])
def plugin(request, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return import_module(request.param)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in (*FAMILIES, *RICHER_FAMILIES)),
        ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.01}),
        ("llama", {"attention_bias": True}),
        ("llama", {"rope_parameters": YARN}),
    ],
    ids=str,
)
def test_each_model_is_right_or_refused(tmp_path, plugin, family, changes):
    make_checkpoint(tmp_path, family, tokenizer=False, **changes)
    is_plain = family == "llama" and not {"attention_bias", "rope_parameters"} & changes.keys()
    if is_plain if plugin.__name__ == "basalt" else family in ATTENTION_ONLY:
        with Engine(tmp_path, plugins=[plugin], **SMALL) as engine:
            assert mean_kl(oracle_logits(tmp_path, PROMPT), engine.logits(PROMPT)) < 1e-8
    else:
        with pytest.raises(UnsupportedError, match=plugin.__name__.partition(".")[0]):
            Engine(tmp_path, plugins=[plugin], **SMALL)


@pytest.mark.parametrize("settings", [{}, {"speculative": "ngram"}], ids=str)
def test_requests_and_the_lifecycle_are_as_on_cpu(llama, tmp_path, plugin, settings):
    prompts = [PROMPT, PROMPT[:20] * 2, [5]]
    params = [SamplingParams(max_tokens=8, seed=n, temperature=n / 2) for n in range(3)]

    def answers(engine):
        return [output.token_ids for output in engine.generate(prompts, params)]

    with Engine(llama, device="cpu", **SMALL) as engine:
        expected = answers(engine)
    with Engine(llama, plugins=[plugin], max_num_batched_tokens=16, **SMALL, **settings) as engine:
        assert "sampling" not in engine.plan.config.features
        assert answers(engine) == expected
        before = engine.logits(PROMPT[:9])
        for level in 1, 2:
            engine.sleep(level)
            engine.wake()
            assert torch.equal(engine.logits(PROMPT[:9]), before)
        engine.save_sharded_state(tmp_path / "saved")
        engine.load(tmp_path / "saved")
        assert answers(engine) == expected


@pytest.mark.parametrize("size", [slow("tensor_parallel_size"), slow("pipeline_parallel_size")])
def test_two_ranks_are_right_or_refused(llama, plugin, size):
    if plugin.__name__ == "basalt":
        with pytest.raises(UnsupportedError, match="one rank"):
            Engine(llama, plugins=[plugin], **SMALL, **{size: 2})
        return
    with Engine(llama, plugins=[plugin], **SMALL, **{size: 2}) as engine:
        assert mean_kl(oracle_logits(llama, PROMPT), engine.logits(PROMPT)) < 1e-8
