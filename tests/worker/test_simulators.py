"""`simulate` loads the add-ons that the device's and the runners' manifests name."""

import sys
from types import SimpleNamespace

import pytest

from bedplate import PluginError, SettingsError
from bedplate.plugin import Manifest, Options, hookimpl
from support.reference_device import ReferenceDevice


class Size(Options):
    cards: int = 1


def stand_in(name, events):
    @hookimpl(wrapper=True)
    def bedplate_init_device(config):
        events.append((name, config.options(Size).cards))
        return (yield)

    manifest = Manifest(contract=1, options=Size if name == "card" else None)
    return SimpleNamespace(manifest=manifest, bedplate_init_device=bedplate_init_device)


class Card(ReferenceDevice):
    manifest = Manifest(contract=1, name="card", simulator="stand_ins:card")

    @hookimpl
    def bedplate_probe(self):
        raise AssertionError("a simulated device is not probed")


class Turbo:
    manifest = Manifest(contract=1, name="turbo", simulator="stand_ins:turbo")

    @hookimpl
    def bedplate_warm_up(self):
        pass


def test_the_devices_simulator_comes_first_and_takes_options(start, monkeypatch):
    events = []
    module = SimpleNamespace(card=stand_in("card", events), turbo=stand_in("turbo", events))
    monkeypatch.setitem(sys.modules, "stand_ins", module)
    plan = start(
        Card(),
        Turbo(),
        device="card",
        runner="turbo",
        simulate=True,
        options={"simulator.cards": 2},
    )
    names = [each.name for each in plan.plugins if each.distribution != "bedplate-core"]
    assert names == ["card", "turbo", "turbo-simulator", "simulator"]
    assert events == [("card", 2), ("turbo", 2)]


def test_the_device_must_be_named(launch):
    with pytest.raises(SettingsError, match=r"needs `device`.*have a simulator: card\."):
        launch(Card(), ReferenceDevice(), simulate=True)


def test_a_simulator_that_lacks_a_module_names_it(launch, tmp_path, monkeypatch):
    (tmp_path / "vendor").mkdir()
    (tmp_path / "vendor" / "simulator.py").write_text("import absent_library")
    monkeypatch.syspath_prepend(tmp_path)
    card = Card()
    card.manifest = Manifest(contract=1, name="card", simulator="vendor.simulator")
    with pytest.raises(PluginError, match="No module named 'absent_library'"):
        launch(card, device="card", simulate=True)


def test_a_simulator_that_is_not_installed_says_what_to_install(launch):
    with pytest.raises(PluginError, match=r"'card' failed to import its simulator.*bedplate-test"):
        launch(Card(), device="card", simulate=True)
