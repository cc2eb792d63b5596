"""`bedplate check --report`."""

import json
import platform
from pathlib import Path

import pytest

from bedplate_testing.kit.report_file import write_report
from bedplate_testing.kit.target import Target
from support.checkpoints import make_checkpoint
from support.modelslim import export
from support.simulated import bedplate


@pytest.fixture
def report(tmp_path):
    def make(*flags):
        done = bedplate("check", "--report", tmp_path / "report.json", *flags)
        assert "Traceback" not in done.stderr
        return done, json.loads((tmp_path / "report.json").read_text())

    return make


def test_it_has_versions_checks_a_kl_and_speeds(report, tmp_path):
    model = make_checkpoint(tmp_path / "model")
    done, found = report("--device", "cpu", "--only", "probe,cache", "--report-model", model)
    assert (done.returncode, found["version"], found["passed"]) == (0, 1, True)
    assert {"torch", "bedplate-core", "bedplate-cpu"} <= found["packages"].keys()
    passed = {check["name"]: check["passed"] for check in found["checks"]}
    assert passed == {"probe": True, "cache": True, "real-model": True}
    assert 0 <= found["real_model"]["kl"] < 1e-4
    assert found["real_model"]["tokens_per_second"].keys() == {"decode", "prefill", "batch"}


@pytest.mark.slow
def test_a_simulator_is_labelled_and_not_timed(report):
    _, found = report("--device", "npu310p", "--simulate", "--only", "probe")
    assert found["simulated"]
    assert found["real_model"]["tokens_per_second"] is None
    assert 0 < found["real_model"]["kl"] < 0.001


@pytest.mark.slow
def test_the_model_may_be_in_a_plugins_format(report, llama, tmp_path):
    export(llama, model := tmp_path / "slim", "W8A8_DYNAMIC")
    _, found = report(
        "--device", "npu310p", "--simulate", "--only", "probe", "--report-model", model
    )
    assert 0 < found["real_model"]["kl"] < 0.01


def test_a_device_that_cannot_start_still_gives_one(report):
    done, found = report("--device", "hpu")
    assert (done.returncode, found["passed"]) == (1, False)
    assert "no Gaudi card" in found["error"]


@pytest.mark.slow
def test_a_model_that_cannot_load_does_not_cost_the_checks(report, tmp_path):
    done, found = report("--device", "cpu", "--only", "probe", "--report-model", tmp_path / "none")
    assert "There is no folder" in found["checks"][1]["failure"]["happened"]
    assert (done.returncode, found["passed"]) == (1, False)
    assert found["checks"][0]["passed"]


def test_a_place_that_cannot_be_written_is_refused_first(tmp_path):
    done = bedplate("check", "--device", "absent", "--report", tmp_path / "none/report.json")
    assert done.returncode
    assert "Cannot write the report" in done.stderr


@pytest.mark.parametrize(
    ("variables", "options", "text"),
    [
        ({}, {}, "http://bob:pa@hunter@proxy"),
        ({}, {}, "https://hub/file?a=1&token=hunter"),
        ({"https_proxy": "bob:hunter@proxy:8080"}, {}, "bob:hunter@proxy:8080"),
        ({"DB_PWD": "a\\hunter"}, {}, repr("a\\hunter")),
        ({}, {"acme.headers": {"Authorization": "Bearer hunter"}}, "sent Bearer hunter"),
    ],
)
def test_no_form_of_a_secret_is_kept(tmp_path, monkeypatch, variables, options, text):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    write_report(tmp_path / "report.json", Target(device="hpu", options=options), {"error": text})
    assert "hunter" not in (tmp_path / "report.json").read_text()


def test_what_an_error_repeats_of_the_machine_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setattr(platform, "node", lambda: "gaudi-7")
    trace = f"hf_abcdefgh hunter22 https://me:pw@proxy {Path.home()}/x on gaudi-7, not gaudi-70"
    target = Target(device="hpu", options={"acme.password": "hunter22", "hpu.mode": "lazy"})
    write_report(tmp_path / "report.json", target, {"checks": [{"trace": trace}]})
    found = json.loads((tmp_path / "report.json").read_text())
    assert found["checks"][0]["trace"] == (
        "<secret> <secret> https://<secret>@proxy ~/x on <host>, not gaudi-70"
    )
    assert found["options"] == {"acme.password": "<secret>", "hpu.mode": "lazy"}
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]
