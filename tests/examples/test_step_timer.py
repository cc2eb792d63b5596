"""The example add-on, installed by pip into a folder that only these tests see."""

import itertools
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from bedplate import Engine, OutOfMemoryError, SamplingParams, SettingsError
from bedplate.plugin import Manifest, SequenceShape, hookimpl
from support.checkpoints import make_checkpoint
from support.reference_device import ReferenceDevice

SOURCE = Path(__file__).parents[2] / "examples" / "step-timer"
TOTAL_BYTES = 64 << 20
THREE_TOKENS = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True)


class WarmingDevice(ReferenceDevice):
    manifest = Manifest(contract=1, name="warming", simulator=f"{__name__}:no_sdk")

    @hookimpl
    def bedplate_warm_up(self, run_step):
        run_step([SequenceShape(query_len=1)])


class NoSdk:
    manifest = Manifest(contract=1)

    @hookimpl
    def bedplate_environment(self):
        return {}


no_sdk = NoSdk()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    target = tmp_path_factory.mktemp("site")
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "--isolated", "install", "--quiet", *options]
    subprocess.run([*pip, "--target", target, SOURCE], check=True)
    return target


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def start(site, folder, monkeypatch):
    monkeypatch.syspath_prepend(site)

    def start(cap=None, **settings):
        options = {"step-timer.cache_cap": cap} if cap else {}
        plugins = [WarmingDevice(TOTAL_BYTES)]
        return Engine(folder, plugins=plugins, options=options, executor="in-process", **settings)

    return start


def test_the_cap_lowers_the_budget_by_an_item(start):
    with start("1MiB") as engine:
        plan = engine.plan
    assert [(item.name, item.size_bytes) for item in plan.budget.items] == [
        ("kept free (step-timer.cache_cap)", TOTAL_BYTES - (1 << 20))
    ]
    assert plan.num_blocks == plan.cache_cost.blocks_within(1 << 20)


def test_a_cap_above_the_budget_changes_nothing(start):
    with start() as engine:
        assert engine.plan.budget.items == ()


@pytest.mark.parametrize(("cap", "error"), [("1", OutOfMemoryError), ("lots", SettingsError)])
def test_a_bad_cap_is_named(start, cap, error):
    with pytest.raises(error, match=r"step-timer\.cache_cap"):
        start(cap)


def test_real_steps_are_timed_and_warm_up_is_not(start, monkeypatch):
    clock = SimpleNamespace(perf_counter_ns=itertools.count(step=500).__next__)
    monkeypatch.setattr("bedplate_step_timer.time", clock)
    with start() as engine:
        (timed,) = engine.generate([[5, 6, 7]], THREE_TOKENS)
        assert engine.stats().counters == {"timed_steps": 3, "step_ns": 1500}
    with start(disabled_plugins=["step-timer"]) as engine:
        assert engine.generate([[5, 6, 7]], THREE_TOKENS)[0].token_ids == timed.token_ids


def test_a_simulated_run_is_not_timed(start):
    with start(device="warming", simulate=True) as engine:
        engine.generate([[5, 6, 7]], THREE_TOKENS)
        assert engine.stats().counters == {}
