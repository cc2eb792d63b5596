"""Installed distributions plug in, and a faulty one is named and harms nobody who did not ask."""

import os
import re
import subprocess
import sys

import pytest

from bedplate import Engine, SamplingParams
from bedplate.hooks.loader import HOOK_NAMES
from bedplate.hooks.selection import survey_plugins
from bedplate.plugin import (
    Cache,
    Device,
    DeviceError,
    MemoryBudget,
    PluginError,
    Runner,
    Settings,
    SettingsError,
    UnsupportedError,
)
from worker.distributions import FAULTS
from worker.fakes import Card, plugin


def states(statuses):
    return {x.distribution: x.state for x in statuses if x.distribution != "bedplate-core"}


def test_a_third_party_wrapper_sees_every_hook_once_and_in_order(install, checkpoint, tmp_path):
    install("bedplate-host", "acme-tracer")
    with Engine(checkpoint) as engine:
        (output,) = engine.generate("Hello", SamplingParams(max_tokens=3, ignore_eos=True))
        engine.save_sharded_state(tmp_path)
    assert len(output.token_ids) == 3
    seen = sys.modules["acme_tracer"].seen
    assert tuple(name for name, _ in seen) == HOOK_NAMES
    five = {
        "bedplate_init_device": Device,
        "bedplate_wrap_graph": Runner,
        "bedplate_determine_memory": MemoryBudget,
        "bedplate_allocate_cache": Cache,
        "bedplate_warm_up": list,
    }
    assert [name for name, _ in seen if name in five] == list(five)
    assert all(isinstance(dict(seen)[name], kind) for name, kind in five.items())


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_add_on_is_named_and_left_out(install, start, warnings, fault):
    install("bedplate-host", f"add-on-{fault}", "acme-tracer")
    plan = start()
    assert states(plan.plugins) == {
        "bedplate-host": "active",
        f"add-on-{fault}": "broken",
        "acme-tracer": "active",
    }
    (warning,) = warnings
    assert re.match(f"Plugin '{fault}' .*{FAULTS[fault][1]}", warning)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_runner_stops_only_the_engine_that_names_it(install, start, warnings, fault):
    install("bedplate-host", f"runner-{fault}")
    assert states(start().plugins) == {"bedplate-host": "active"}
    assert not warnings
    assert f"runner_{fault}" not in sys.modules
    with pytest.raises(PluginError, match=f"Plugin '{fault}' .*{FAULTS[fault][1]}"):
        start(runner=fault)


@pytest.mark.parametrize(
    ("distribution", "name"), [("add-on-import", "import"), ("acme-unimportable", "unimportable")]
)
def test_giving_a_plugin_options_counts_as_asking_for_it(install, launch, distribution, name):
    install("bedplate-host", distribution)
    with pytest.raises(PluginError, match=f"'{name}' failed to import.*{distribution}"):
        launch(options={f"{name}.level": 1})


def test_a_runner_is_active_when_named(install, start):
    install("bedplate-host", "acme-turbo")
    assert start().warm_ups == ()
    assert [(done.by, done.summary) for done in start(runner="turbo").warm_ups] == [
        ("turbo", "spun up")
    ]
    with pytest.raises(SettingsError, match=r"No runner named 'trubo'.*Did you mean 'turbo'"):
        start(runner="trubo")


def test_a_disabled_plugin_is_not_imported(install, start):
    install("bedplate-host", "acme-tracer")
    assert states(start(disabled_plugins="tracer").plugins) == {"bedplate-host": "active"}
    assert "acme_tracer" not in sys.modules
    with pytest.raises(SettingsError, match="Did you mean 'tracer'"):
        start(disabled_plugins="tracker")


def test_a_duplicate_name_names_both_distributions(install, start, warnings):
    install("bedplate-host", "acme-twin", "rival-twin")
    found = states(start().plugins)
    assert (found["acme-twin"], found["rival-twin"]) == ("broken", "broken")
    assert "'twin' is provided by acme-twin and rival-twin" in warnings[0]
    with pytest.raises(PluginError, match="'twin' is provided by acme-twin and rival-twin"):
        start(options={"twin.block_size": 1})


@pytest.mark.parametrize("newcomer", ["acme-host", "acme-host-add-on"])
def test_a_newcomer_cannot_take_a_devices_name(install, start, warnings, newcomer):
    install("bedplate-host", newcomer)
    assert start().plugins[0].distribution == "bedplate-host"
    (warning,) = warnings
    assert f"provided by {newcomer} and bedplate-host" in warning


def test_asking_for_an_ambiguous_device_is_refused(install, launch):
    install("bedplate-host", "acme-host")
    with pytest.raises(PluginError, match="acme-host and bedplate-host"):
        launch(device="host")


def test_an_object_cannot_take_an_installed_name(install, launch):
    install("bedplate-host", "acme-tracer")
    twin = plugin("tracer", warm_up=lambda: None)
    with pytest.raises(PluginError, match="both installed and in `plugins`"):
        launch(twin)
    launch(twin, disabled_plugins="tracer")


def test_an_add_on_for_another_layout_is_left_out_unless_asked_for(install, start, warnings):
    install("bedplate-host", "acme-picky")
    assert states(start().plugins)["acme-picky"] == "broken"
    assert "'picky' needs the cache layout tiled" in warnings[0]
    picky = plugin("asked", {"cache_layouts": ("tiled",)}, warm_up=lambda: None)
    with pytest.raises(UnsupportedError, match="'asked' needs the cache layout tiled"):
        start(picky)


UNUSABLE = {
    "absent": (DeviceError, "'absent' is not available: Load the driver"),
    "unimportable": (PluginError, "'unimportable' failed to import.*absent_sdk"),
    "flaky": (PluginError, "'flaky' failed in bedplate_probe: OSError: bus error"),
    "partial": (PluginError, "'partial' is a device, so it must implement bedplate_init_device"),
}
UNUSABLE_DISTRIBUTIONS = [f"acme-{name}" for name in UNUSABLE]


def test_the_best_present_device_wins(install, launch):
    install("bedplate-host", *UNUSABLE_DISTRIBUTIONS)
    assert launch().config.settings.device == "host"
    install("acme-card")
    assert launch().config.settings.device == "card"
    assert launch(device="host").config.settings.device == "host"
    assert launch(Card().plugin()).config.settings.device == "fake"


@pytest.mark.parametrize("name", UNUSABLE)
def test_a_device_that_was_asked_for_never_falls_back(install, launch, monkeypatch, name):
    install("bedplate-host", f"acme-{name}")
    error, words = UNUSABLE[name]
    with pytest.raises(error, match=words):
        launch(device=name)
    monkeypatch.setenv("BEDPLATE_DEVICE", name)
    with pytest.raises(error, match=words):
        launch()


def test_an_unknown_device_suggests_the_nearest(install, launch):
    install("bedplate-host", "acme-card")
    with pytest.raises(SettingsError, match=r"No device named 'cart'.*Did you mean 'card'"):
        launch(device="cart")


def test_with_no_usable_device_each_says_why(install, launch):
    install(*UNUSABLE_DISTRIBUTIONS)
    with pytest.raises(DeviceError) as caught:
        launch()
    for _, words in UNUSABLE.values():
        caught.match(words)


def test_a_broken_probe_is_not_blamed_on_its_wrapper(install, start):
    install("bedplate-host", "acme-flaky", "acme-tracer")
    assert states(start().plugins)["acme-tracer"] == "active"


@pytest.mark.parametrize("device", [None, "cpu"])
def test_with_no_device_plugin_the_error_says_how_to_get_one(install, launch, device):
    install("acme-tracer")
    with pytest.raises(DeviceError, match=r"No device plugin is installed.*pip install"):
        launch(device=device)


def test_disabling_every_device_is_not_mistaken_for_having_none(install, launch):
    install("bedplate-host")
    with pytest.raises(SettingsError, match="Every device plugin is in `disabled_plugins`"):
        launch(disabled_plugins="host")


def test_the_survey_gives_each_plugins_state_and_reason(install):
    expected = {
        "acme-card": "active",
        "bedplate-host": "available",
        "acme-absent": "absent",
        "acme-flaky": "broken",
        "acme-turbo": "available",
        "add-on-misspelt": "broken",
        "acme-tracer": "active",
        "acme-tuner": "disabled",
    }
    install(*expected)
    found = survey_plugins(Settings(disabled_plugins="fine-tuner"))
    assert states(found) == expected
    by_name = {status.name: status for status in found}
    assert (by_name["turbo"].version, by_name["turbo"].hooks) == ("1.2", ("bedplate_warm_up",))
    assert by_name["absent"].detail == "Load the driver."
    assert "bus error" in by_name["flaky"].detail


def test_torch_is_imported_only_after_the_environment_is_set(sites, checkpoint):
    program = """
import os, sys
import bedplate, bedplate.plugin
assert "torch" not in sys.modules, "by the import"

from bedplate.hooks import loader, selection
from bedplate.worker import config, worker
kept = {"host", "tracer", "builtin-chat", "builtin-models", "builtin-pooling", "builtin-tokenizer"}
others = {found.name for found in loader.find_installed()} - kept
settings = {"disabled_plugins": list(others)}
assert selection.survey_plugins(bedplate.plugin.Settings(**settings))
assert "torch" not in sys.modules, "by the survey"

class Watcher:
    @bedplate.plugin.hookimpl
    def bedplate_environment(self):
        return {"SET_BY_PLUGIN": "yes"}

    @bedplate.plugin.hookimpl(wrapper=True)
    def bedplate_init_device(self):
        print(os.environ["SET_BY_PLUGIN"], "torch" in sys.modules)
        raise bedplate.DeviceError("far enough")
        yield

try:
    bedplate.Engine(sys.argv[1], plugins=[Watcher()], **settings)
except bedplate.DeviceError as error:
    print(error)
"""
    path = os.pathsep.join(str(sites[name]) for name in ("bedplate-host", "acme-tracer"))
    output = subprocess.check_output(
        [sys.executable, "-c", program, checkpoint],
        env=os.environ | {"PYTHONPATH": path},
        text=True,
    )
    assert output == "yes False\nfar enough\n"
