"""What an engine can do with a model that comes through transformers."""

import json
import subprocess
import sys

import pytest
import torch

from bedplate import Engine, SamplingParams
from bedplate_transformers.runner import FallbackRunner
from fallback.architectures import plain_logits
from fallback.sweep import TEXTS, Dictation, start_engine, way_of, worst_divergence
from formats.packers import quantize_checkpoint
from support.checkpoints import LONGROPE, make_checkpoint
from support.marks import slow
from support.oracle import mean_kl
from support.reference_device import ReferenceDevice

GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
EXACT = 1e-8


def test_a_model_that_bedplate_lacks_needs_no_flag_and_reuses_prefixes(tiny):
    folder, expected = tiny("gpt_neox")
    with Engine(folder, block_size=16, speculative="ngram") as engine:
        assert way_of(engine) == "paged"
        assert "plain forward pass" in engine.plan.warm_ups[-1].summary
        first, second = (engine.generate([TEXTS[0]], GREEDY)[0] for _ in range(2))
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 80)
    assert first.token_ids == second.token_ids
    assert first.token_ids[0] == expected[0][-1].argmax()


def test_a_stateful_model_says_what_is_off_and_forgets_ended_sequences(tiny, monkeypatch):
    held, run = [], FallbackRunner.run

    def counting(self, step):
        logits = run(self, step)
        held.append(len(self._sequences._running))
        return logits

    monkeypatch.setattr(FallbackRunner, "run", counting)
    with Engine(tiny("mamba")[0], speculative="ngram") as engine:
        changed = {x.setting for x in engine.plan.adjustments if x.by == "transformers"}
        assert {"enable_prefix_caching", "speculative"} <= changed
        assert "linear_attention" in engine.plan.facts["no faster, because"]
        engine.generate([text[:20] for text in TEXTS], GREEDY)
        assert held[-1] == 2
        engine.generate([TEXTS[0][:20]], GREEDY)
        assert held[-1] == 1


@pytest.mark.parametrize("way", ["paged", "stateful", "recomputed"])
def test_a_slower_way_can_be_chosen_and_runs_on_the_reference_ops(tiny, way):
    folder, expected = tiny("olmo3")
    dictation = Dictation()
    with start_engine(folder, dictation, ReferenceDevice(), way=way) as engine:
        assert way_of(engine) == way
        assert worst_divergence(engine, dictation, expected) < EXACT


def test_the_cpu_records_a_traced_model(tiny):
    with Engine(tiny("olmo3")[0]) as engine:
        assert engine.plan.facts["graph"].endswith("replayed in one native call")


def test_the_check_at_load_keeps_to_the_smallest_limits(tiny):
    folder, expected = tiny("olmo3")
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 2, "max_model_len": 8}
    with start_engine(folder, way="paged", **limits) as engine:
        assert mean_kl(expected[0][:7], engine.logits(TEXTS[0][:7])) < EXACT


def test_weights_are_quantised_while_loading(tiny):
    folder, expected = tiny("gpt_neox")
    with Engine(folder, quantization="int8") as engine:
        assert 1e-7 < mean_kl(expected[0], engine.logits(TEXTS[0])) < 0.004


def test_published_quantised_weights_keep_their_codes(tiny, tmp_path):
    plain = tmp_path / "plain"
    folder = quantize_checkpoint(tiny("olmoe")[0], tmp_path / "awq", "awq", plain=plain)
    with Engine(folder) as engine:
        assert "dequantised" not in engine.plan.facts
        assert "packed as published" in engine.plan.facts["weights"]
    # The cpu rounds activations for such weights, which sends some tokens to other experts.
    with Engine(folder, plugins=[ReferenceDevice()]) as engine:
        assert mean_kl(plain_logits(plain, TEXTS)[0], engine.logits(TEXTS[0])) < EXACT


@pytest.mark.parametrize("model_type", ["deepseek_v4", slow("olmo3"), slow("marian")])
def test_sleep_save_and_swap_keep_the_logits(tiny, tmp_path, model_type):
    text = TEXTS[0][:40]
    with Engine(tiny(model_type)[0]) as engine:
        before = engine.logits(text)
        for level in (1, 2):
            engine.sleep(level)
            engine.wake()
            assert torch.equal(engine.logits(text), before)
        engine.save_sharded_state(tmp_path / "saved")
        engine.load(tmp_path / "saved")
        assert torch.equal(engine.logits(text), before)


def test_the_context_ends_where_results_would_depend_on_the_texts_length(tmp_path):
    folder = make_checkpoint(tmp_path, "phi3", **LONGROPE)
    with start_engine(folder) as engine:
        assert engine.plan.max_model_len == 64


def test_the_context_ends_with_the_table_of_positions(tiny):
    with Engine(tiny("roberta")[0]) as engine:
        assert engine.plan.max_model_len == 255  # Its positions start after the padding's.
        assert engine.logits([5] * 255).isfinite().all()


def run_program(source, *arguments):
    command = [sys.executable, "-c", source, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    return json.loads(done.stdout)


def test_a_native_model_does_not_import_transformers(tiny):
    source = (
        "import json, sys, bedplate\n"
        "with bedplate.Engine(sys.argv[1]) as engine:\n"
        "    names = [plugin.name for plugin in engine.plan.plugins]\n"
        "print(json.dumps(['transformers' in names, 'transformers' in sys.modules]))"
    )
    assert run_program(source, tiny("llama")[0]) == [True, False]


@pytest.mark.slow
def test_the_driver_of_a_spawned_worker_does_not_import_torch(tiny):
    folder, expected = tiny("gpt_neox")
    source = (
        "import json, sys, bedplate\n"
        "with bedplate.Engine(sys.argv[1], executor='mp') as engine:\n"
        "    params = bedplate.SamplingParams(max_tokens=1, temperature=0)\n"
        "    [output] = engine.generate([json.loads(sys.argv[2])], params)\n"
        "print(json.dumps([output.token_ids[0], 'torch' in sys.modules]))"
    )
    assert run_program(source, folder, TEXTS[0]) == [expected[0][-1].argmax(), False]
