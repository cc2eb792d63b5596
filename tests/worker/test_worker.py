"""A worker's life: what it does in which order, and what it leaves behind."""

import random
import shutil
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode

from bedplate.builtin.models import BUILTIN_MODELS
from bedplate.plugin import (
    DeviceError,
    ModelError,
    Ops,
    PluginError,
    Runner,
    SequenceShape,
    Step,
    UnsupportedError,
)
from bedplate.worker.worker import Worker
from models.harness import TOKEN_IDS, TOLERANCE, distance, edit_config, ignore
from support.oracle import oracle_logits
from worker.fakes import Card, plugin, raising

PROMPT = Step(
    token_ids=TOKEN_IDS[:20],
    query_lens=[20],
    cached_lens=[0],
    block_tables=[[5, 2]],
    rows=range(20),
)


def logits_of(launch):
    worker = Worker(launch)
    worker.start(ignore)
    try:
        return torch.tensor(worker.run(PROMPT).logits)
    finally:
        worker.close()


def test_a_life_from_start_to_close(launch):
    card = Card()
    worker = Worker(launch(card.plugin(warm_up=lambda: card.events.append("warm up")), seed=7))
    worker.start(ignore)
    worker.close()
    worker.close()
    assert card.events == [
        "wrap",
        *("allocate 0", "bind 0", "release", "free 0"),
        *("allocate 32", "bind 32", "warm up", "seed 7"),
        *("release", "free 32", "close runner", "close device"),
    ]
    assert all(weight.data is None for weight in card.model.weights.values())


def test_a_step_gives_the_models_logits(launch, checkpoint):
    expected = oracle_logits(checkpoint, PROMPT.token_ids)
    assert distance(logits_of(launch(Card().plugin())), expected) < TOLERANCE


def test_each_phase_records_its_memory(start):
    card = Card()
    plan = start(card.plugin())
    weights_bytes = sum(weight.data.nbytes for weight in card.model.weights.values())
    assert [(phase.name, phase.memory_bytes) for phase in plan.phases] == [
        ("initialise the device", 0),
        ("load the weights", weights_bytes),
        ("wrap the graph", 0),
        ("determine the memory", 0),
        ("allocate the cache", plan.cache_bytes),
        ("warm up", 0),
    ]
    assert plan.budget.items[0].size_bytes == weights_bytes


def test_a_phase_is_charged_for_the_work_that_it_queued(start, monkeypatch):
    clock, queued = [0], []

    class Queueing(Card):
        def synchronize(self):
            clock[0] += sum(queued)
            queued.clear()

    monkeypatch.setattr("bedplate.worker.phases.time.perf_counter", lambda: clock[0])
    plan = start(Queueing().plugin(warm_up=lambda: queued.append(5)))
    assert [phase.seconds for phase in plan.phases] == [0, 0, 0, 0, 0, 5]


def test_an_unseeded_start_draws_a_seed_without_the_hosts_generators(start):
    before = random.getstate(), torch.get_rng_state()
    card = Card()
    first, second = start(card.plugin()), start(Card().plugin())
    assert first.seed != second.seed
    assert card.events[-1] == f"seed {first.seed}"
    assert random.getstate() == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])


def test_torchs_vector_maths_starts_on_one_thread(start):
    """Otherwise one process in some hundreds gets a rotary table that is partly off by 0.0001."""
    sizes = []

    class Witness(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in {"cos", "sin", "exp", "log", "sqrt", "tanh", "erf"}:
                sizes.append(args[0].numel())
            return function(*args, **(kwargs or {}))

    with Witness():
        start(Card().plugin())
    assert sizes[0] == 1 < max(sizes)


def test_warm_up_runs_any_shape_in_the_scratch_block(start):
    card = Card()
    shapes = [SequenceShape(query_len=1, cached_len=40), SequenceShape(query_len=3)]
    start(card.plugin(warm_up=lambda run_step: run_step(shapes)))
    (step,) = card.steps
    assert (step.kind, step.positions()) == ("dummy", [40, 0, 1, 2])
    assert step.block_tables == [[32] * 3, [32]]


@pytest.mark.parametrize(
    ("capabilities", "settings", "words"),
    [
        ({"dtypes": ("float16",)}, {}, "dtype='float32'. Choose from: float16"),
        ({}, {"kv_cache_dtype": "fp8"}, "kv_cache_dtype='fp8'"),
        ({}, {"quantization": "int4"}, "quantization='int4'. Leave it out"),
        ({"cache_layout": "tiled"}, {}, "'borrower' needs the cache layout plain.*has tiled"),
    ],
)
def test_a_mismatch_is_refused_before_weights_load(start, capabilities, settings, words):
    card = Card(**capabilities)
    borrower = plugin("borrower", {"cache_layouts": ("plain",)}, wrap_graph=lambda: None)
    with pytest.raises(UnsupportedError, match=words):
        start(card.plugin(), borrower, runner="borrower", **settings)
    assert (card.used_bytes, card.events) == (0, ["close device"])


def test_a_device_with_its_own_layout_must_allocate_its_own_cache(start):
    with pytest.raises(PluginError, match=r"'fake'.*'tiled'.*bedplate_allocate_cache"):
        start(Card(cache_layout="tiled").plugin(allocate_cache=lambda: None))


def assert_all_given_back(card):
    count = card.events.count
    assert (count("close device"), card.events[-1]) == (1, "close device")
    assert count("close runner") == count("wrap")
    for blocks in (0, 32):
        assert count(f"free {blocks}") == count(f"allocate {blocks}")
    assert not card.model or all(weight.data is None for weight in card.model.weights.values())


@pytest.mark.parametrize(
    "hook",
    [
        *("init_device", "ops", "wrap_graph", "cache_cost"),
        *("determine_memory", "limit_memory", "allocate_cache", "warm_up"),
    ],
)
@pytest.mark.parametrize("error", [DeviceError("no"), KeyboardInterrupt()], ids=repr)
def test_a_start_that_fails_after_any_answer_gives_everything_back(start, hook, error):
    def fail_afterwards():
        yield
        raise error

    card = Card()
    with pytest.raises(type(error)):
        start(card.plugin(), plugin("saboteur", **{hook: fail_afterwards}))
    assert_all_given_back(card)


def test_a_runner_that_fails_to_wrap_gets_the_inner_ones_closed(start):
    card = Card()
    with pytest.raises(PluginError, match="'outer'"):
        start(card.plugin(), plugin("outer", wrap_graph=raising(OSError())))
    assert card.events == ["wrap", "close runner", "close device"]


def test_a_failed_load_frees_what_it_had_packed(start):
    packed = []

    class Full(Ops):
        def pack(self, spec, tensor):
            if len(packed) == 3:
                raise MemoryError("card full")
            data = super().pack(spec, tensor)
            packed.append(weakref.ref(data))
            return data

    with pytest.raises(DeviceError, match="load the weights: MemoryError: card full") as caught:
        start(Card().plugin(ops=lambda fallback: Full(fallback)))
    assert caught.value.__cause__.__traceback__
    assert [reference() for reference in packed] == [None] * 3


@pytest.mark.parametrize("task", ["Loading weights", "Compiling"])
def test_an_exception_from_progress_cancels_the_start_as_it_is(start, task):
    def cancel(name, done, total):
        if name == task and done:
            raise InterruptedError("enough")

    card = Card()
    with pytest.raises(InterruptedError, match="enough"):
        start(card.plugin(warm_up=lambda progress: progress("Compiling", 1, 9)), progress=cancel)
    assert_all_given_back(card)


def test_a_failing_clean_up_does_not_hide_the_first_failure(start, warnings):
    class Stuck(Runner):
        def close(self):
            super().close()
            raise OSError("stuck")

    card = Card()
    with pytest.raises(DeviceError, match="too hot"):
        start(
            card.plugin(warm_up=raising(DeviceError("too hot"))),
            plugin("outer", wrap_graph=lambda runner: Stuck(runner)),
        )
    assert_all_given_back(card)
    assert "stuck" in warnings[0]


@pytest.mark.parametrize("method", ["memory", "synchronize", "describe"])
def test_a_failing_device_is_named(start, method):
    card = Card()
    setattr(card, method, raising(OSError("bus error")))
    with pytest.raises(DeviceError, match=r"Device 'fake' failed to .*OSError: bus error\.$"):
        start(card.plugin())
    assert_all_given_back(card)


def test_a_failing_runner_points_at_the_plugins_that_supply_runners(start):
    class Unbindable(Runner):
        def bind(self, cache):
            raise OSError("no")

    with pytest.raises(DeviceError, match="may also lie with these plugins: outer"):
        start(Card().plugin(), plugin("outer", wrap_graph=lambda runner: Unbindable(runner)))


def test_logits_of_the_wrong_shape_name_the_runner(launch):
    class Padded(Runner):
        def run(self, step):
            return super().run(step).repeat(2, 1)

    with pytest.raises(DeviceError, match=r"Padded returned.*\[40, 300\].*not \(20, 300\)"):
        logits_of(launch(Card().plugin(wrap_graph=lambda runner: Padded(runner))))


class Negated(BUILTIN_MODELS["LlamaForCausalLM"]):
    def logits(self, normed):
        return self.ops.apply("negate", torch.neg, super().logits(normed))


def registering(architecture, model_class):
    return plugin("zoo", models=lambda: {architecture: model_class})


def test_a_plugin_adds_a_model(launch, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    edit_config(folder, architectures=["NegatedForCausalLM"])
    with pytest.raises(UnsupportedError, match="NegatedForCausalLM"):
        launch(Card().plugin(), model=folder)
    added = launch(Card().plugin(), registering("NegatedForCausalLM", Negated), model=folder)
    assert torch.equal(logits_of(added), -logits_of(launch(Card().plugin())))


def test_a_plugins_model_replaces_a_built_in_one_for_its_engine_only(launch):
    assert launch(Card().plugin(), registering("LlamaForCausalLM", Negated)).model_class is Negated
    assert launch(Card().plugin()).model_class is BUILTIN_MODELS["LlamaForCausalLM"]


@pytest.mark.parametrize(
    ("read", "words"),
    [(lambda cls, raw: raw["depth"], "KeyError.*depth"), (lambda cls, raw: raw, "not a ModelSpec")],
)
def test_a_faulty_model_class_is_named(launch, read, words):
    class Faulty(Negated):
        read_spec = classmethod(read)

    with pytest.raises(ModelError, match=rf"Faulty\.read_spec.*{words}"):
        launch(Card().plugin(), registering("LlamaForCausalLM", Faulty))


@pytest.mark.parametrize("is_in_use", [True, False])
def test_a_failure_points_at_a_models_plugin_only_if_its_model_is_in_use(start, is_in_use):
    card = Card()
    card.describe = raising(OSError("bus error"))
    zoo = registering("LlamaForCausalLM" if is_in_use else "OtherForCausalLM", Negated)
    idle = plugin("idle", models=lambda: {"IdleForCausalLM": Negated.__base__})
    ending = "with these plugins: zoo" if is_in_use else "bus error"
    with pytest.raises(DeviceError, match=rf"{ending}\.$"):
        start(card.plugin(), idle, zoo)
