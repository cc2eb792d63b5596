"""What an engine can do with a model that comes through transformers."""

import gc
import json
import subprocess
import sys

import pytest
import torch

from bedplate import Engine, ModelError, SamplingParams
from bedplate.engine.scheduler import Scheduler
from bedplate_cpu.device import CpuDevice
from bedplate_transformers.runner import FallbackRunner
from bedplate_transformers.sequential import Sequences
from bedplate_transformers.stand_ins import StandInOps
from fallback.architectures import plain_logits
from fallback.sweep import TEXTS, Dictation, start_engine, way_of, worst_divergence
from formats.packers import quantize_checkpoint
from models.harness import edit_config, edit_tensors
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


def test_a_saved_model_opens_although_bedplate_has_a_family_for_it(tiny, tmp_path):
    """So it is with any saved model whose family a later release adds."""
    folder, expected = tiny("llama")
    with start_engine(folder) as engine:
        engine.save_sharded_state(tmp_path / "saved")
    with Engine(tmp_path / "saved") as engine:
        assert mean_kl(expected[0], engine.logits(TEXTS[0])) < EXACT


@pytest.mark.parametrize("way", ["paged", "stateful", slow("traced"), slow("recomputed")])
def test_preemption_changes_no_token_and_leaves_no_state(tiny, monkeypatch, way):
    prompts = [text[:length] for text in TEXTS for length in (9, 20)]
    params = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
    with start_engine(tiny("llama")[0], way=way) as engine:
        expected = [output.token_ids for output in engine.generate(prompts, params)]
        pick = Scheduler._pick_chunks

        # A model that keeps its own state never runs out of blocks, but yields to other callers.
        def preempting(self, allowance):
            if self.num_scheduled % 5 == 0 and len(self.running) > 1:
                self._preempt(self.running[-1])
            return pick(self, allowance)

        monkeypatch.setattr(Scheduler, "_pick_chunks", preempting)
        assert [output.token_ids for output in engine.generate(prompts, params)] == expected
        assert engine.stats().preemptions
        states = []
        monkeypatch.setattr(Sequences, "_advance", counting_states(states))
        engine.generate(prompts[:1], params)
        assert set(states) <= {1}


def counting_states(counts):
    advance = Sequences._advance

    def counting(self, *arguments):
        counts.append(len(self._running))
        return advance(self, *arguments)

    return counting


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gpt_neox", "mamba"])
def test_replicas_give_transformers_tokens(tiny, model_type):
    folder, expected = tiny(model_type)
    lengths = range(30, 36)
    with Engine(folder, data_parallel_size=2) as engine:
        engine.sleep(2)
        engine.wake()
        outputs = engine.generate([TEXTS[0][:length] for length in lengths], GREEDY)
    assert [x.token_ids[0] for x in outputs] == [expected[0][n - 1].argmax() for n in lengths]


def test_a_model_that_takes_a_prompt_in_one_pass_has_a_short_context_by_default(copy_of):
    edit_config(folder := copy_of("jamba"), max_position_embeddings=262144)
    with Engine(folder) as engine:
        assert engine.plan.max_model_len == 4096
        engine.load(folder, max_model_len=5000)
        assert engine.plan.max_model_len == 5000


def test_the_context_ends_where_results_would_depend_on_the_texts_length(tmp_path):
    folder = make_checkpoint(tmp_path, "phi3", **LONGROPE)
    with start_engine(folder) as engine:
        assert engine.plan.max_model_len == 64


def test_the_context_ends_with_the_table_of_positions(tiny):
    with Engine(tiny("roberta")[0]) as engine:
        assert engine.plan.max_model_len == 255  # Its positions start after the padding's.
        assert engine.logits([5] * 255).isfinite().all()


def test_the_survey_leaves_nothing_for_the_memory_budget_to_count(copy_of, monkeypatch):
    edit_config(folder := copy_of("mamba2"), note="No other test has surveyed this config.")
    left_at_trim = []

    def trim(self):
        left_at_trim.append(sum(type(each) is StandInOps for each in gc.get_objects()))

    monkeypatch.setattr(CpuDevice, "trim", trim)
    gc.disable()
    try:
        with Engine(folder):
            assert left_at_trim == [0]
    finally:
        gc.enable()


def test_speculation_and_a_failed_swap_change_no_token(tiny, copy_of):
    folder, prompts = tiny("gpt_neox")[0], [TEXTS[0][:7] * 5, TEXTS[1][:20]]
    params = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)
    edit_tensors(damaged := copy_of("mamba"), lambda tensors: tensors.popitem())
    with Engine(folder) as engine:
        expected = [output.token_ids for output in engine.generate(prompts, params)]
        engine.load(folder, speculative="ngram")
        with pytest.raises(ModelError, match="lacks"):
            engine.load(damaged)
        assert [output.token_ids for output in engine.generate(prompts, params)] == expected
        assert engine.stats().drafted_tokens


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


WATCHED_START = """
import json, os, subprocess, sys, bedplate
from bedplate.plugin import Manifest, hookimpl

class Setter:
    manifest = Manifest(contract=1, name="setter")

    @hookimpl
    def bedplate_environment(self):
        return {"FOR_TORCH": "set"}

class Watcher:
    def find_spec(self, name, *_):
        if name == "torch":
            seen["at import"] = os.environ.get("FOR_TORCH")

def audit(event, arguments):
    if event == "subprocess.Popen" and "answer_parent" in str(arguments[1]):
        seen["children"] += 1

seen = {"children": 0}
sys.meta_path.insert(0, Watcher())
sys.addaudithook(audit)
bedplate.Engine(sys.argv[1], plugins=[Setter()] if sys.argv[2] == "True" else []).close()
print(json.dumps(seen))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sets_variables", "expected"),
    [(False, {"children": 0, "at import": None}), (True, {"children": 1, "at import": "set"})],
)
def test_torch_is_imported_twice_only_if_a_plugin_sets_its_environment(
    tiny, sets_variables, expected
):
    assert run_program(WATCHED_START, tiny("gpt_neox")[0], sets_variables) == expected
