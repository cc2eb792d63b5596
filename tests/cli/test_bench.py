import pytest

from bedplate.builtin.commands.workloads import BATCH, DECODE, PREFILL, Timing


@pytest.fixture
def bench(bedplate, tiny):
    return lambda *arguments: bedplate("bench", tiny, "--device", "cpu", *arguments)


def test_each_workload_counts_its_own_tokens():
    timing = Timing(first_token_seconds=2, last_token_seconds=4)
    assert [each.rate(timing) for each in (DECODE, PREFILL, BATCH)] == [127 / 2, 256, 512]


def test_it_reports_every_round_and_cuts_what_does_not_fit(bench):
    result = bench("--json", "--rounds", 2, "--max-model-len", 64, "--quantization", "int8")
    report = result.json()
    shapes = {
        name: (each["requests"], each["prompt_tokens"], each["new_tokens"], len(each["rounds"]))
        for name, each in report["workloads"].items()
    }
    assert shapes == {"decode": (1, 32, 32, 2), "prefill": (1, 63, 1, 2), "batch": (16, 32, 32, 2)}
    assert report["facts"]["weights"].startswith("int8")
    assert not report["settings"]["enable_prefix_caching"]
    assert "prefill is 1 × 63 in, 1 out" in result.stderr


def test_the_table_names_the_workloads(bench):
    lines = bench("--rounds", 1, "--max-model-len", 8).stdout.splitlines()
    assert [line.split()[0] for line in lines[-3:]] == ["decode", "prefill", "batch"]


def test_the_table_names_the_weights_once_and_owns_up_to_speculation(bench):
    lines = bench("--rounds", 1, "--max-model-len", 8, "--speculative", "ngram").stdout.splitlines()
    labels = [line.split()[0] for line in lines if line.strip()]
    assert (labels.count("weights"), labels.count("speculation")) == (1, 1)


def test_a_context_too_short_to_time_is_refused(bench):
    assert "max_model_len to 4 or more" in bench("--max-model-len", 3).error()


def test_a_simulated_device_reports_no_speed(bench, simulated):
    assert "simulator's speed says nothing" in bench().error()
