import json
from collections import Counter
from itertools import pairwise

import pytest
from loguru import logger

from bedplate import Engine, EngineError, RequestError, SamplingParams, SettingsError
from lifecycle.helpers import PROMPT, SMALL, answer
from support.reference_device import ReferenceDevice

PHASES = ["schedule", "prepare", "forward", "sample"]


def spans(path, category):
    events = json.loads(path.read_bytes())["traceEvents"]
    return [event for event in events if event["ph"] == "X" and event.get("cat") == category]


def lies_within(inner, outer):
    # Each side rounds to a microsecond from its own origin.
    return outer["ts"] - 2 <= inner["ts"] and inner["ts"] + inner["dur"] <= end_of(outer) + 2


def end_of(event):
    return event["ts"] + event["dur"]


@pytest.mark.parametrize("settings", [{}, {"enforce_eager": True}, {"executor": "mp"}], ids=str)
def test_a_trace_has_the_phases_and_each_kernel(first, tmp_path, settings):
    with Engine(first, **SMALL, **settings) as engine:
        before = answer(engine, 10)
        engine.start_profile(tmp_path / "new")
        assert answer(engine, 10) == before
        path = engine.stop_profile()
    assert list((tmp_path / "new").iterdir()) == [path]

    events = spans(path, "engine")
    assert [event["name"] for event in events] == ["step", *PHASES] * 4
    assert events[0]["args"] == {"step": 4, "sequences": 1, "tokens": 10, "rows": 1}
    assert all(end_of(a) == b["ts"] for a, b in pairwise(events[1:5]))
    kernels = spans(path, "kernel")
    forwards = [event for event in events if event["name"] == "forward"]
    assert all(any(lies_within(kernel, each) for each in forwards) for kernel in kernels)
    counts = Counter(kernel["name"] for kernel in kernels)
    assert (counts["attention"], counts["linear 300x64"], counts["linear 512x64"]) == (8, 4, 8)


def test_a_device_without_a_profiler_gets_torchs(first, tmp_path):
    with Engine(first, plugins=[ReferenceDevice()], profile_dir=tmp_path) as engine:
        engine.start_profile()
        answer(engine, 10)
        path = engine.stop_profile()
    products = [event for event in spans(path, "cpu_op") if event["name"] == "aten::linear"]
    steps = [event for event in spans(path, "engine") if event["name"] == "step"]
    assert len(products) == 4 * 9
    assert all(steps[0]["ts"] - 1000 < each["ts"] < end_of(steps[-1]) + 1000 for each in products)


@pytest.mark.parametrize(
    ("steps", "expected"), [("3,5", [3, 4, 5]), ((0, 0), [0]), (2, [2]), ("6,99", [6, 7])]
)
def test_profile_steps_traces_those_and_carries_on(first, tmp_path, steps, expected):
    params = SamplingParams(max_tokens=8, ignore_eos=True)
    with Engine(first, profile_steps=steps, profile_dir=tmp_path, **SMALL) as engine:
        assert len(engine.generate([PROMPT[:5]], params)[0].token_ids) == 8
    (path,) = tmp_path.iterdir()
    assert [e["args"]["step"] for e in spans(path, "engine") if e["name"] == "step"] == expected


@pytest.mark.parametrize("steps", ["5,3", "1,2,3", "-1", "a", True, ""])
def test_bad_steps_are_refused(first, steps):
    with pytest.raises(SettingsError, match="profile_steps"):
        Engine(first, profile_steps=steps)


def test_mistakes_are_errors_that_spoil_nothing(first, other, tmp_path):
    (tmp_path / "file").touch()
    with Engine(first, **SMALL) as engine:
        with pytest.raises(EngineError, match="No profile is being recorded"):
            engine.stop_profile()
        with pytest.raises(RequestError, match=r"Cannot write traces in .*file"):
            engine.start_profile(tmp_path / "file")
        engine.start_profile(tmp_path)
        with pytest.raises(EngineError, match="being recorded already"):
            engine.start_profile(tmp_path)
        engine.load(other)
        answer(engine, 10)
        assert len(spans(engine.stop_profile(), "engine")) == 4 * 5


def test_each_step_logs_its_number_and_shape(first):
    lines = []
    sink = logger.add(lambda line: lines.append(line.record["message"]), level="DEBUG")
    logger.enable("bedplate")
    try:
        with Engine(first, **SMALL) as engine:
            engine.generate([PROMPT[:5], PROMPT[:3]], SamplingParams(max_tokens=2, ignore_eos=True))
    finally:
        logger.disable("bedplate")
        logger.remove(sink)
    assert [line for line in lines if line.startswith("Step")] == [
        "Step 0: 2 sequences, 8 tokens, 2 rows",
        "Step 1: 2 sequences, 2 tokens, 2 rows",
    ]
