"""What goes wrong on a real card, and on the stand-in too, unless the plugin steers round it."""

import pytest
import torch

from bedplate import Engine, OutOfMemoryError, SamplingParams
from bedplate_hpu.errors import explaining_memory
from support.checkpoints import make_checkpoint
from support.oracle import mean_kl, oracle_logits
from support.simulated import card_witness, inspecting

SMALL = {"max_model_len": 64, "max_num_batched_tokens": 32, "max_num_seqs": 2, "warm_up": False}
TOKENS = [(37 * i + i * i) % 297 + 3 for i in range(60)]


def simulate(model, options=None, **settings):
    options = {"simulator.memory": "64MiB", **(options or {})}
    return Engine(model, device="hpu", simulate=True, options=options, **SMALL | settings)


def assert_right(engine, folder):
    assert mean_kl(oracle_logits(folder, TOKENS), engine.logits(TOKENS)) < 0.02


@pytest.mark.slow
def test_the_delta_nets_norm_survives_the_compiler(tmp_path):
    folder = make_checkpoint(tmp_path, "qwen3_5_text", dtype="bfloat16")
    with simulate(folder) as engine:
        assert_right(engine, folder)


def test_a_mask_past_the_limit_is_cut(llama):
    def lower_the_limit(config, runner):
        from bedplate_hpu import attention
        from bedplate_hpu.simulator import arithmetic

        assert arithmetic.MASK_LIMIT_BYTES == 2**31
        attention.MASK_LIMIT_BYTES = arithmetic.MASK_LIMIT_BYTES = 2**11

    with simulate(llama, plugins=[inspecting(lower_the_limit)], enforce_eager=True) as engine:
        assert_right(engine, llama)


@pytest.mark.slow
def test_lazy_collectives_follow_a_mark_step(llama):
    with simulate(llama, {"hpu.mode": "lazy"}, tensor_parallel_size=2) as engine:
        assert_right(engine, llama)


@pytest.mark.slow
def test_ranks_do_not_share_an_inherited_module(llama, monkeypatch):
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "6,7")
    monkeypatch.setenv("HLS_MODULE_ID", "6")
    with simulate(llama, tensor_parallel_size=2, enforce_eager=True) as engine:
        assert_right(engine, llama)


@pytest.mark.slow
@pytest.mark.parametrize("value", ["0", "1"])
def test_graphs_are_right_with_or_without_the_tensor_cache(llama, monkeypatch, value):
    monkeypatch.setenv("PT_HPUGRAPH_DISABLE_TENSOR_CACHE", value)
    with simulate(llama, {"hpu.mode": "lazy"}, enable_prefix_caching=False) as engine:
        engine.logits(TOKENS[::-1])
        assert_right(engine, llama)


def test_a_workspace_that_does_not_fit_is_out_of_memory():
    with pytest.raises(OutOfMemoryError, match="Lower it"), explaining_memory("now", "Lower it."):
        raise RuntimeError("workspace Allocation of size ::1073741824 failed!")


@pytest.mark.slow
def test_a_long_prompt_bypasses_the_graphs(llama):
    def count_graphs(config, runner):
        graphed = runner.inner._layers._graphed
        forward = graphed.forward

        def counting(*arguments, bypass_hpu_graphs=False):
            runner.inner._counters["bypassed" if bypass_hpu_graphs else "graphed"] += 1
            return forward(*arguments, bypass_hpu_graphs=bypass_hpu_graphs)

        graphed.forward = counting

    plugins = [card_witness(), inspecting(count_graphs)]
    with simulate(llama, {"hpu.mode": "lazy"}, plugins=plugins, block_size=8) as engine:
        engine.generate([TOKENS], SamplingParams(max_tokens=2, ignore_eos=True))
        counters = engine.stats().counters
    assert (counters["graphed"], counters["bypassed"]) == (2, 1)


@pytest.mark.slow
def test_the_card_chooses_the_tokens_that_the_host_would(llama):
    def tokens(**more):
        ways = ({"temperature": 0}, {"temperature": 0.8}, {"top_k": 5}, {"top_p": 0.7})
        params = [SamplingParams(max_tokens=8, seed=n, **way, **more) for n, way in enumerate(ways)]
        outputs = engine.generate([TOKENS[n : n + 5] for n in range(4)], params)
        return torch.tensor([output.token_ids for output in outputs])

    with simulate(llama) as engine:
        assert torch.equal(tokens(ignore_eos=True), tokens(ignore_eos=True, logprobs=0))
