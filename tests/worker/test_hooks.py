"""How answers are checked and combined, and in which order plugins wrap."""

import os
from dataclasses import replace
from functools import cache

import pytest

from bedplate import Engine
from bedplate.engine.inputs import logits_processors
from bedplate.hooks.loader import HOOK_NAMES
from bedplate.plugin import (
    Adjustment,
    BudgetItem,
    CacheCost,
    DeviceError,
    MemoryBudget,
    MemoryLimit,
    Model,
    PluginError,
    RequestError,
    Runner,
    SamplingParams,
    SequenceStart,
    SettingsError,
    WarmUp,
    hookimpl,
)
from bedplate.reference.cache import ReferenceCache
from worker.fakes import Card, plugin, raising

OVERDRAWN = MemoryBudget(total_bytes=9, items=(BudgetItem(name="credit", size_bytes=-1),))

BAD_ANSWERS = [
    ("probe", lambda: True, "a Probe"),
    ("probe", lambda: None, "a Probe"),
    ("models", lambda: {"X": object}, "subclasses of Model"),
    ("models", lambda: {"X": Model}, "Model to implement build_layer"),
    ("adjust_config", lambda: {"block_size": 8}, "a list of Adjustment"),
    ("adjust_config", lambda: [Adjustment(setting="block", value=8, reason="")], "'block_size'"),
    ("adjust_config", lambda: [Adjustment(setting="block_size", value=0, reason="")], "size=0"),
    ("adjust_config", lambda: [Adjustment(setting="device", value="x", reason="")], "no change"),
    ("environment", lambda: {"THREADS": 4}, "strings"),
    ("environment", lambda: {"THREADS=4": ""}, "can be set"),
    ("init_device", lambda: None, "a Device"),
    ("init_device", lambda: "cuda:0", "a Device"),
    ("ops", lambda: object(), "an Ops"),
    ("wrap_graph", lambda runner: runner.run, "a Runner"),
    ("wrap_graph", lambda: Runner(None), "around the one given"),
    ("cache_cost", lambda: CacheCost(fixed_bytes=0, bytes_per_block=0), "at least one"),
    ("determine_memory", lambda: 1 << 30, "a MemoryBudget"),
    ("determine_memory", lambda: MemoryBudget(total_bytes=1e9, items=()), "whole bytes"),
    ("determine_memory", lambda: OVERDRAWN, "not negative"),
    ("limit_memory", lambda: MemoryLimit(cache_bytes=-1, reason=""), "not negative"),
    ("allocate_cache", lambda: 4096, "a Cache"),
    ("allocate_cache", lambda config: ReferenceCache(config, "cpu", 3), "num_blocks is 0"),
    ("warm_up", lambda: "done", "a WarmUp"),
]


@pytest.mark.parametrize(("hook", "answer", "expected"), BAD_ANSWERS)
def test_a_bad_answer_names_the_plugin_the_hook_and_what_was_expected(
    start, hook, answer, expected
):
    def innocent():
        return (yield)

    words = f"Plugin 'fake' answered bedplate_{hook} with .*; expected .*{expected}"
    with pytest.raises(PluginError, match=words):
        start(Card().plugin(**{hook: answer}), plugin("innocent", **{hook: innocent}))


@pytest.mark.parametrize("hook", [name.removeprefix("bedplate_") for name in HOOK_NAMES[:-2]])
def test_a_crash_names_the_plugin_and_keeps_its_cause(checkpoint, hook):
    cause = KeyError("lane")
    with pytest.raises(PluginError, match=f"'fake' failed in bedplate_{hook}: KeyError") as caught:
        Engine(checkpoint, plugins=[Card().plugin(**{hook: raising(cause)})])
    assert caught.value.__cause__ is cause


def test_a_wrapper_may_replace_an_answer_or_recover_from_an_error(start):
    def halve():
        budget = yield
        return replace(budget, items=(), total_bytes=budget.cache_bytes // 2)

    def recover():
        try:
            return (yield)
        except DeviceError as error:
            return [WarmUp(summary=f"skipped: {error}")]

    device = Card(num_blocks=63).plugin(warm_up=raising(DeviceError("too hot")))
    plan = start(device, plugin("helper", determine_memory=halve, warm_up=recover))
    assert plan.num_blocks == 31
    assert plan.warm_ups == (WarmUp(summary="skipped: too hot", by="helper"),)


def test_a_wrappers_own_answer_is_checked(start):
    def spoil():
        return [*(yield), "warm"]

    def stutter():
        yield
        yield

    with pytest.raises(PluginError, match="'outer' answered bedplate_warm_up with 'warm'"):
        start(Card().plugin(), plugin("outer", warm_up=spoil))
    with pytest.raises(PluginError, match=r"'outer' failed.*yield exactly once"):
        start(Card().plugin(), plugin("outer", warm_up=stutter))


def test_runners_nest_device_first_then_named_runners_then_add_ons(start):
    entered = []

    class Named(Runner):
        def __init__(self, inner, name):
            super().__init__(inner)
            self.name = name

        def run(self, step):
            entered.append(self.name)
            return super().run(step)

    def answering(name):
        return plugin(name, wrap_graph=lambda runner: Named(runner, name))

    def wrapping():
        return Named((yield), "wrapper")

    device = Card().plugin(
        wrap_graph=lambda runner: Named(runner, "device"), warm_up=lambda run_step: run_step()
    )
    start(
        answering("observer"),
        answering("second"),
        plugin("wrapper", wrap_graph=wrapping),
        plugin("abstainer", wrap_graph=lambda: None),
        answering("first"),
        answering("last"),
        device,
        runner=["first", "second"],
    )
    assert entered[::-1] == ["device", "first", "second", "observer", "wrapper", "last"]


def test_the_cores_default_comes_after_even_a_trylast_answer(start):
    card = Card()
    device = card.plugin()
    hookimpl(trylast=True)(device.bedplate_allocate_cache)
    start(device)
    assert "allocate 32" in card.events


def test_environments_merge_and_a_conflict_names_the_plugins(start, monkeypatch, warnings):
    def setting(name, **variables):
        return plugin(name, environment=lambda: variables)

    monkeypatch.setenv("LANES", "1")
    monkeypatch.setenv("MODE", "lazy")
    start(Card().plugin(), setting("a", LANES="2"), setting("b", LANES="2", MODE="eager"))
    assert (os.environ["LANES"], os.environ["MODE"]) == ("2", "eager")
    assert "torch is already imported, so setting LANES, MODE" in warnings[0]
    with pytest.raises(SettingsError, match="a and b want different values for LANES"):
        start(Card().plugin(), setting("a", LANES="3"), setting("b", LANES="4"))


def test_logits_processors_come_innermost_first_and_extra_needs_a_taker(launch):
    ready = launch(
        Card().plugin(),
        plugin("first", logits_processor=lambda: min),
        plugin("second", logits_processor=lambda params: max if params.extra else None),
    )
    start = SequenceStart(
        prompt_token_ids=(1,), end_token_ids=frozenset(), vocab_size=2, tokenizer=None
    )
    assert logits_processors(ready.hooks, SamplingParams(), start) == [min]
    assert logits_processors(ready.hooks, SamplingParams(extra={"second": 1}), start) == [min, max]
    with pytest.raises(RequestError, match="Did you mean 'second'"):
        logits_processors(ready.hooks, SamplingParams(extra={"secnd": 1}), start)


class Cached:
    @hookimpl
    @cache  # noqa: B019
    def bedplate_warm_up(self):
        pass


class OldStyle:
    @hookimpl(hookwrapper=True)
    def bedplate_warm_up(self):
        yield


@pytest.mark.parametrize(
    ("objects", "words"),
    [
        ([OldStyle], "'OldStyle' is a class"),
        ([OldStyle()], "'OldStyle' wraps bedplate_warm_up in pluggy's old style"),
        ([Cached()], "'Cached' defines bedplate_warm_up, which would never be called"),
        (["cpu"], "has no hooks"),
        ([plugin("a", warm_up=lambda: None)] * 2, "'a' is in `plugins` twice"),
        ([plugin("a", ops=lambda: None)], "'a' answers bedplate_ops, which only a device may do"),
        ([plugin("a", {"options": dict}, warm_up=lambda: None)], "not a subclass of"),
    ],
)
def test_an_unfit_object_is_named(launch, objects, words):
    with pytest.raises(PluginError, match=words):
        launch(Card().plugin(), *objects)


def test_an_optional_hook_of_a_later_contract_is_ignored(start):
    newer = plugin("newer", warm_up=lambda: WarmUp(summary="ran"))
    newer.bedplate_teleport = hookimpl(optionalhook=True)(lambda: None)
    assert start(Card().plugin(), newer).warm_ups[0].summary == "ran"
