"""Settings and options, from arguments and variables, and the adjustments that plugins make."""

import pytest

from bedplate.hooks.settings import read_settings
from bedplate.plugin import Adjustment, Options, SettingsError, UnsupportedError
from worker.fakes import Card, plugin, raising


def test_arguments_beat_variables_which_beat_defaults(monkeypatch):
    monkeypatch.setenv("BEDPLATE_BLOCK_SIZE", "8")
    monkeypatch.setenv("BEDPLATE_MAX_NUM_SEQS", "4")
    monkeypatch.setenv("BEDPLATE_DTYPE", "")
    settings = read_settings({"block_size": 32, "max_num_seqs": None})
    assert (settings.block_size, settings.max_num_seqs, settings.dtype) == (32, 4, "auto")
    assert settings.model_fields_set == {"block_size", "max_num_seqs"}


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("enforce_eager", "1", True),
        ("enable_prefix_caching", "false", False),
        ("memory_utilization", " 0.5 ", 0.5),
        ("kv_cache_memory_bytes", "2GiB", 2 << 30),
        ("runner", "a, b", ("a", "b")),
    ],
)
def test_a_variable_is_converted(monkeypatch, name, text, value):
    monkeypatch.setenv(f"BEDPLATE_{name.upper()}", text)
    assert getattr(read_settings({}), name) == value


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"max_model_length": 8}, "'max_model_length'. Did you mean 'max_model_len'"),
        ({"blocksize": None}, "Did you mean 'block_size'"),
        ({"block_size": 0}, "block_size=0"),
        ({"block_size": True}, "block_size=True"),
        ({"memory_utilization": float("nan")}, "memory_utilization=nan"),
        ({"dtype": "fp16"}, "dtype='fp16'"),
    ],
)
def test_a_bad_setting_is_named(arguments, words):
    with pytest.raises(SettingsError, match=words):
        read_settings(arguments)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("BEDPLATE_BLOCK_SIZE", "block_size='many'.*comes from BEDPLATE_BLOCK_SIZE"),
        ("BEDPLATE_BLOCKSIZE", "Did you mean BEDPLATE_BLOCK_SIZE"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, name, words):
    monkeypatch.setenv(name, "many")
    with pytest.raises(SettingsError, match=words):
        read_settings({})


@pytest.mark.parametrize("name", ["BEDPLATE_SERVICE_HOST", "BEDPLATE_CPU__BLOCK_SIZE"])
def test_other_variables_are_not_taken_for_misspelt_settings(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    assert not read_settings({}).model_fields_set


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"max_model_len": 257}, SettingsError, "257.*256"),
        ({"tensor_parallel_size": 3}, SettingsError, "tensor_parallel_size"),
        ({"executor": "ray"}, SettingsError, "'ray'"),
        ({"simulate": True, "device": "fake"}, UnsupportedError, "'fake' has no simulator"),
    ],
)
def test_what_cannot_be_honoured_is_refused(launch, settings, error, words):
    with pytest.raises(error, match=words):
        launch(Card().plugin(), **settings)


class Knobs(Options):
    graph_reserve: float = 0.1
    threads: int = 1


@pytest.fixture
def knobs(launch):
    tuner = plugin("My-tuner", {"options": Knobs}, warm_up=lambda: None)
    return lambda options: launch(Card().plugin(), tuner, options=options).config.options(Knobs)


def test_options_are_typed_and_come_from_arguments_or_variables(knobs, monkeypatch):
    assert knobs({}) == Knobs(graph_reserve=0.1, threads=1)
    monkeypatch.setenv("BEDPLATE_MY_TUNER__THREADS", "3")
    monkeypatch.setenv("BEDPLATE_MY_TUNER__GRAPH_RESERVE", "0.3")
    assert knobs({"My-tuner.graph-reserve": "0.2"}) == Knobs(graph_reserve=0.2, threads=3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"My-tuner.thread": 2}, "Did you mean 'My-tuner.threads'"),
        ({"My-tuner.threads": "all"}, "My-tuner.threads='all'"),
        ({"My-tunr.threads": 2}, "Did you mean 'My-tuner'"),
        ({"fake.threads": 2}, "'fake', but no active plugin of that name takes any"),
        ({"threads": 2}, "plugin.option"),
        (["My-tuner.threads=2"], "takes a dict"),
    ],
)
def test_a_bad_option_is_named(knobs, options, words):
    with pytest.raises(SettingsError, match=words):
        knobs(options)


@pytest.mark.parametrize("name", ["BEDPLATE_MY_TUNER__THREADS", "BEDPLATE_OTHER__THREADS"])
def test_a_bad_option_from_a_variable_names_the_variable(knobs, monkeypatch, name):
    monkeypatch.setenv(name, "all")
    with pytest.raises(SettingsError, match=name):
        knobs({})


def wanting(name, setting, value, when=lambda config: True):
    wish = Adjustment(setting=setting, value=value, reason=f"{name} says so")
    return plugin(name, adjust_config=lambda config: [wish] if when(config) else None)


def story(config):
    return [(a.by, a.setting, a.previous, a.value) for a in config.adjustments]


def test_an_adjustment_records_who_and_why(launch, warnings):
    config = launch(Card().plugin(), wanting("tiler", "block_size", "64")).config
    assert config.settings.block_size == 64
    assert story(config) == [("tiler", "block_size", 16, 64)]
    assert config.adjustments[0].reason == "tiler says so"
    assert not warnings


def test_overruling_the_user_is_a_warning(launch, warnings):
    launch(Card().plugin(), wanting("tiler", "block_size", 64), block_size=8)
    assert warnings == ["tiler changed block_size from 8 to 64: tiler says so"]


def test_a_preference_yields_to_the_user(launch):
    polite = wanting("tiler", "block_size", 64, lambda config: config.is_default("block_size"))
    assert launch(Card().plugin(), polite).config.settings.block_size == 64
    assert launch(Card().plugin(), polite, block_size=16).config.settings.block_size == 16


def test_each_plugin_sees_what_the_others_changed(launch):
    follower = wanting("b", "max_num_batched_tokens", 64, lambda c: c.settings.block_size == 64)
    config = launch(Card().plugin(), follower, wanting("a", "block_size", 64)).config
    assert story(config) == [
        ("a", "block_size", 16, 64),
        ("b", "max_num_batched_tokens", 2048, 64),
        ("core", "max_num_seqs", 256, 64),
    ]


@pytest.mark.parametrize("take_turns", [False, True])
def test_plugins_that_disagree_are_both_named(launch, take_turns):
    rivals = [
        wanting(name, "block_size", size, lambda c, size=size: c.settings.block_size != size)
        if take_turns
        else wanting(name, "block_size", size)
        for name, size in (("a", 32), ("b", 64))
    ]
    with pytest.raises(SettingsError, match="cannot agree") as caught:
        launch(Card().plugin(), *rivals)
    caught.match(r"a wants block_size=32 \(a says so\)")
    caught.match(r"b wants block_size=64 \(b says so\)")


def test_a_plugins_refusal_reaches_the_user_as_it_is(launch):
    refusal = UnsupportedError("No sliding windows here.")
    with pytest.raises(UnsupportedError) as caught:
        launch(Card().plugin(adjust_config=raising(refusal)))
    assert caught.value is refusal


def test_without_chunked_prefill_a_step_holds_a_whole_prompt(launch):
    whole = {"enable_chunked_prefill": False, "max_num_seqs": 8}
    small_steps = wanting(
        "a", "max_num_batched_tokens", 64, lambda c: c.is_default("max_num_batched_tokens")
    )
    config = launch(Card().plugin(), small_steps, **whole).config
    assert story(config)[-1] == ("core", "max_num_batched_tokens", 64, 256)
    with pytest.raises(SettingsError, match="is 64 and max_model_len is 256"):
        launch(Card().plugin(), max_num_batched_tokens=64, **whole)
    # A plugin that shortens the context removes the conflict.
    short = wanting("a", "max_model_len", 64)
    config = launch(Card().plugin(), short, max_num_batched_tokens=64, **whole).config
    assert story(config) == [("a", "max_model_len", None, 64)]
