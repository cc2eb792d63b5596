import json

import pytest

GREEDY = "--device", "host", "--max-tokens", 4, "--temperature", 0, "--ignore-eos"


def test_a_saved_model_gives_the_same_answer(bedplate, tiny, tmp_path):
    flags = "--device", "host", "--pattern", "{part}.safetensors", "--max-size", "200KiB"
    result = bedplate("save", tiny, tmp_path / "saved", *flags)
    assert (result.status, result.stdout) == (0, "")
    assert (tmp_path / "saved" / "1.safetensors").exists()
    answers = [bedplate("run", model, "Hi", *GREEDY).stdout for model in (tiny, tmp_path / "saved")]
    assert answers[0] == answers[1] != ""

    refused = bedplate("save", "no-such-model/", tmp_path / "saved")
    assert (refused.status, "holds a checkpoint already" in refused.stderr) == (1, True)
    assert bedplate("save", tiny, tmp_path / "saved", *flags, "--overwrite").status == 0


def test_run_writes_a_trace_of_all_steps_or_of_some(bedplate, tiny, tmp_path):
    for name, flags, expected in ("all", [], [0, 1, 2, 3]), ("one", ["--profile-steps", "2"], [2]):
        assert (
            bedplate("run", tiny, "Hi", *GREEDY, "--profile", tmp_path / name, *flags).status == 0
        )
        (path,) = (tmp_path / name).iterdir()
        events = json.loads(path.read_text())["traceEvents"]
        assert [event["args"]["step"] for event in events if event["name"] == "step"] == expected


def test_a_folder_that_cannot_hold_traces_is_refused_before_the_load(bedplate, tmp_path):
    (tmp_path / "file").touch()
    result = bedplate("run", "no-such-model/", "Hi", "--profile", tmp_path / "file")
    assert "Cannot write traces" in result.error()


def test_calibration_takes_the_models_own_text_or_a_file_however_it_was_saved(
    bedplate, tiny, tmp_path
):
    def save(name, *flags):
        settings = "--device", "cpu", "--quantization", "int4", "--max-model-len", 64
        result = bedplate("save", tiny, tmp_path / name, *settings, *flags)
        assert result.status == 0, result.stderr
        return b"".join(path.read_bytes() for path in (tmp_path / name).glob("*.safetensors"))

    text = "One line.\nAnd another, déjà vu.\n" * 20
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    (tmp_path / "b.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    own, given = save("own", "--calibrate"), save("a", "--calibration-text", tmp_path / "a.txt")
    assert len({save("plain"), own, given}) == 3
    assert save("again", "--calibrate") == own
    assert save("b", "--calibration-text", tmp_path / "b.txt") == given


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "Cannot read"), (b" \n", "has no text"), ("Hi".encode("utf-16"), "not UTF-8")],
)
def test_a_bad_calibration_text_is_refused_before_the_load(bedplate, tmp_path, content, cause):
    if content:
        (tmp_path / "text").write_bytes(content)
    flags = "--calibration-text", tmp_path / "text"
    assert cause in bedplate("save", "no-such-model/", tmp_path / "saved", *flags).error()
