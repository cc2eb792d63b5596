"""Two ranks of each simulated device, in its graphs."""

import contextlib
import os
import signal

import pytest
import torch

from bedplate import Engine, EngineError, SamplingParams, SettingsError
from models.harness import TOKEN_IDS
from parallel.helpers import PROMPTS, SCORED, answers, pids_of
from support.checkpoints import make_checkpoint
from support.marks import slow
from support.oracle import mean_kl, oracle_logits
from support.simulated import card_witness

SMALL = {"simulate": True, "max_model_len": 128, "max_num_seqs": 2, "kv_cache_memory_bytes": "1MiB"}
TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
XLITE = {"device": "npu", "runner": "xlite"}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("wide"), dtype="bfloat16", head_dim=64)


def logprob_error(folder, outputs):
    errors = []
    for output in outputs:
        expected = oracle_logits(folder, output.prompt_token_ids + output.token_ids[:-1])
        rows = expected[-len(output.token_ids) :].log_softmax(-1)
        errors += [
            row[x.token_id] - x.logprob for row, x in zip(rows, output.logprobs, strict=True)
        ]
    return torch.tensor(errors).abs().mean()


@pytest.mark.parametrize(
    ("device", "sizes"),
    [
        slow({"device": "hpu"}, TENSOR),
        slow({"device": "hpu"}, PIPELINE),
        slow({"device": "hpu", "options": {"hpu.mode": "lazy"}}, TENSOR),
        slow({"device": "hpu", "options": {"hpu.mode": "lazy"}}, PIPELINE),
        slow({"device": "npu310p"}, PIPELINE),
        slow({"device": "npu310p"}, TENSOR),
        slow({"device": "npu"}, TENSOR),
        slow({"device": "cuda"}, TENSOR),
        slow({"device": "cuda"}, PIPELINE),
        ({**XLITE}, TENSOR),
        slow({**XLITE, "options": {"xlite.mode": "full"}}, {**TENSOR, "data_parallel_size": 2}),
    ],
    ids=str,
)
def test_two_ranks_match_transformers_and_compile_nothing_after_warm_up(wide, device, sizes):
    with Engine(wide, plugins=[card_witness()], **device, **sizes, **SMALL) as engine:
        compiles = engine.stats().counters["card"]
        assert mean_kl(oracle_logits(wide, TOKEN_IDS), engine.logits(TOKEN_IDS)) < 0.002
        assert logprob_error(wide, engine.generate(PROMPTS, SCORED)) < 0.05
        assert engine.stats().counters["card"] == compiles
        if "hpu.mode" not in device.get("options", {}):
            before = answers(engine)
            engine.sleep()
            engine.wake()
            assert answers(engine) == before


@pytest.mark.slow
@pytest.mark.parametrize("device", ["hpu", "npu310p"])
def test_mamba_gathers_in_a_graph(tmp_path, device):
    # Every expert is chosen, since rounding could turn a near tie.
    experts = {"num_local_experts": 4, "num_experts_per_tok": 4}
    folder = make_checkpoint(tmp_path, "granitemoehybrid", dtype="bfloat16", **experts)
    with Engine(folder, device=device, warm_up=False, **TENSOR, **SMALL) as engine:
        assert logprob_error(folder, engine.generate(PROMPTS[:2], SCORED)) < 0.05


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_xlites_replicas_keep_in_step_for_experts(tmp_path, wide, ranks):
    """Its stand-in waits for every replica in every pass, and checks the sizes of their outputs."""
    # Every expert is chosen, since rounding could turn a near tie.
    folder = make_checkpoint(
        tmp_path, "qwen3_moe", dtype="bfloat16", head_dim=64, num_experts_per_tok=8
    )
    sizes = {"data_parallel_size": 2, "tensor_parallel_size": ranks}
    with Engine(folder, distributed_timeout_seconds=30, **sizes, **XLITE, **SMALL) as engine:
        for _ in range(10):  # Either replica may be the first to finish the last step.
            before = engine.stats().counters["xlite_steps"]
            outputs = engine.generate(PROMPTS[1], SCORED)
            steps = engine.stats().counters["xlite_steps"] - before
            assert steps == 2 * ranks * (SCORED.max_tokens - 1)
        # One replica decodes while the other takes a prompt, and then has fewer sequences.
        lengths = [SamplingParams(**{**dict(SCORED), "max_tokens": n}) for n in (9, 2, 5, 3, 7)]
        outputs += engine.generate(PROMPTS, lengths)
        assert logprob_error(folder, outputs) < 0.05
        with pytest.raises(SettingsError, match="step together"):
            engine.load(wide)


@pytest.mark.slow
def test_xlites_replicas_of_a_dense_model_run_and_fail_apart(wide):
    with Engine(wide, data_parallel_size=2, **XLITE, **SMALL) as engine:
        before = engine.stats().counters["xlite_steps"]
        engine.generate(PROMPTS[1], SCORED)
        assert engine.stats().counters["xlite_steps"] == before + SCORED.max_tokens - 1
        os.kill(pids_of(engine)[0], signal.SIGKILL)
        with contextlib.suppress(EngineError):  # This one may still go to the lost replica.
            engine.generate(PROMPTS[1], SCORED)
        assert logprob_error(wide, engine.generate(PROMPTS, SCORED)) < 0.05
