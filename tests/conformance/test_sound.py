"""The kit passes plugins that keep the contract, whatever their traits."""

import pytest

from bedplate_testing.kit.catalog import CHECKS
from bedplate_testing.kit.driver import run_checks
from bedplate_testing.kit.target import Target
from support.marks import slow


@pytest.mark.slow
def test_the_plugin_that_the_broken_ones_come_from_passes_every_check():
    report = run_checks(Target(device="acme"))
    assert [(result.name, result.failure) for result in report.results] == [
        (name, None) for name in CHECKS
    ]
    untried = [r.name for r in report.results if any("Not tried" in note for note in r.notes)]
    assert untried == [
        "invariance",
        "sampling",
        "adapters",
        "images",
        "torch-models",
        "sequence-ids",
        "schemes",
    ]


def test_a_simulated_run_is_called_so_and_uses_the_simulators_counts():
    report = run_checks(Target(device="acme", settings={"simulate": True}), ["compiles", "close"])
    assert report.passed
    assert "on a simulator, not hardware" in str(report)
    assert "counted by the runner and the simulator" in report.results[0].notes[0]


@pytest.mark.parametrize("block_size", [1, 24, 128])
def test_generations_are_chunked_share_prefixes_and_are_preempted(check_here, block_size):
    result = check_here("acme", "generation", block_size=block_size)
    assert result.failure is None
    counts = [int(part.split()[-1]) for part in result.notes[0].split(";")]
    assert len(counts) == 3
    assert min(counts) > 0


@pytest.mark.parametrize("name", ["padding", "generation", "compiles"])
def test_a_device_may_go_without_chunking_and_prefix_caching(check_here, name):
    settings = {"enable_chunked_prefill": False, "enable_prefix_caching": False}
    assert check_here("acme", name, **settings).failure is None


def test_refusing_an_awkward_model_is_fair_and_noted(check_here):
    result = check_here("acme", "models", options={"acme.only_head_size": 64})
    assert result.failure is None
    assert [note.split(" is refused")[0] for note in result.notes] == [
        "Llama of odd sizes",
        "Qwen3 with biases and a sliding window",
        "Llama with heads of 256",
    ]


@pytest.mark.parametrize("name", ["ops", "models"])
def test_activations_in_fp8_are_within_the_bounds(check_here, name):
    assert check_here("fair-fp8", name, quantization="fp8").failure is None


def test_a_device_may_take_only_some_quantised_weights(check_here):
    result = check_here("fair-schemes", "schemes")
    assert (result.failure, list(result.notes)) == (None, ["Declined: shuffled columns"])


def test_the_cpu_computes_every_later_feature(check_here):
    result = check_here("cpu", "features")
    tried = "Gemma 3, Gemma 2, gpt-oss, Gemma 4, a model that needs 'added-biases'"
    assert (result.failure, list(result.notes)) == (None, [tried])


@pytest.mark.parametrize("device", ["cpu", slow("fair-runner")])
@pytest.mark.parametrize("name", ["torch-models", "sequence-ids"])
def test_runners_that_heed_capture_and_ids_pass(check_here, device, name):
    result = check_here(device, name)
    assert (result.failure, list(result.notes)) == (None, [])


@pytest.mark.parametrize("device", ["cpu", slow("fair-runner")])
@pytest.mark.parametrize("name", ["adapters", "images"])
def test_devices_that_take_adapters_and_images_pass(check_here, device, name):
    result = check_here(device, name)
    assert result.failure is None
    assert "Not tried" not in result.notes[0]


def test_the_cpu_computes_the_features_of_encoders(check_here):
    result = check_here("cpu", "encoder")
    notes = ["With 'encoder-window', on ModernBERT", "With 'relative-bias', on MPNet"]
    assert (result.failure, list(result.notes)) == (None, notes)


def test_quantised_encoders_are_checked(check_here):
    assert check_here("acme", "encoder", quantization="int8").failure is None


def test_a_declared_feature_that_no_model_can_try_is_noted(check_here):
    result = check_here("fair-sinks", "features")
    assert result.failure is None
    assert result.notes[-1].startswith("Not tried: 'attention-sinks'")


def test_the_cpu_takes_every_quantised_weight(check_here):
    result = check_here("cpu", "schemes")
    assert (result.failure, list(result.notes)) == (None, [])


@pytest.mark.slow
def test_ranks_pass_whatever_quantisation_is_asked_for():
    assert run_checks(Target(device="cpu", settings={"quantization": "int4"}), ["ranks"]).passed


def test_variables_for_the_device_do_not_reach_the_oracle(check_here, monkeypatch):
    monkeypatch.setenv("BEDPLATE_ACME__ONLY_HEAD_SIZE", "64")
    assert check_here("acme", "generation").failure is None
