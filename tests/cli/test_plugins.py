import pytest

from bedplate.plugin import VERSION_1_FEATURES


@pytest.fixture
def _troubled(install, monkeypatch):
    install("troubled", devices={"card": "devices:absent", "wreck": "unimportable"})
    monkeypatch.setenv("BEDPLATE_DEVICE", "host")


@pytest.mark.usefixtures("_troubled")
def test_each_plugin_is_listed_with_its_state_and_reason(bedplate):
    result = bedplate("plugins")
    sections = [" ".join(section.split()) for section in result.stdout.split("\n\n")]
    text = {section.split()[0]: section for section in sections}
    assert text["host"] == (
        "host (device) state active found the host, on plain torch version 1.5 (samples) "
        "hooks probe, init_device, determine_memory features those of version 1, "
        "adapters, added-biases, attention-sinks, clamped-experts, encoder-window, "
        "image-attention, images, learned-scales, relative-bias, sequence-ids, shared-kv, "
        "soft-capping, state-snapshots, torch-models"
    )
    assert "state absent reason no card: [bold]x[/red] :smile: \\x1b[2J" in text["card"]
    assert "state broken reason failed to import" in text["wreck"]
    assert "the SDK is missing" in text["wreck"]
    assert result.status == 0
    assert "No device plugin" not in result.stderr


@pytest.mark.usefixtures("_troubled")
def test_json_lists_the_same(bedplate, monkeypatch):
    monkeypatch.setenv("BEDPLATE_DISABLED_PLUGINS", "card")
    found = {plugin["name"]: plugin for plugin in bedplate("plugins", "--json").json()}
    states = [found[name]["state"] for name in ("host", "puppet", "card", "wreck")]
    assert states == ["active", "available", "disabled", "broken"]
    assert found["puppet"]["version"] == "1.5"
    assert "bedplate_warm_up" in found["puppet"]["hooks"]


def test_without_a_device_plugin_it_says_how_to_get_one(bedplate, tiny, monkeypatch):
    monkeypatch.setattr("bedplate.hooks.loader.GROUPS", {})
    assert "pip install" in bedplate("plugins").stderr
    assert bedplate("plugins", "--json").json() == []
    assert "pip install" in bedplate("run", tiny, "Hi").error()


def test_the_built_in_add_ons_come_last_with_a_line_each(bedplate, monkeypatch):
    monkeypatch.setenv("BEDPLATE_DISABLED_PLUGINS", "folder")
    title, *lines = bedplate("plugins").stdout.split("\n\n")[-1].splitlines()
    states = dict(line.split()[:2] for line in lines if not line.startswith("   "))
    assert title == "Built-in add-ons"
    assert (states["builtin-models"], states["folder"]) == ("active", "disabled")


def test_devices_and_runners_show_their_features(bedplate):
    features = {each["name"]: each["features"] for each in bedplate("plugins", "--json").json()}
    assert {"ops", "sampling"} < set(features["cuda"])
    assert "ops" not in features["xlite"]
    assert features["structured"] is None
    (cuda,) = [part for part in bedplate("plugins").stdout.split("\n\n") if part.startswith("cuda")]
    later = sorted(set(features["cuda"]) - VERSION_1_FEATURES)
    assert " ".join(cuda.split()).endswith(", ".join(["those of version 1", *later]))
