"""Steps are sized by a made-up device's clock, which advances by what each step would cost."""

from typing import NamedTuple

import numpy as np
import pytest

from bedplate.engine import scheduler
from bedplate.engine.core import EngineCore
from bedplate.engine.pacing import Pacer
from bedplate.engine.request import Request, Sequence
from bedplate.engine.served_model import ServedModel
from bedplate.engine.tracing import Tracer
from bedplate.plugin import Config, ModelSpec, Settings
from bedplate.worker.worker import StepResult

SPEC = ModelSpec(
    architecture="Fake",
    dtype="float32",
    vocab_size=1,
    hidden_size=1,
    intermediate_size=1,
    max_positions=20_000,
    layers=(),
    norm_eps=0,
    activation="silu",
)


class Speed(NamedTuple):
    """A step costs 1 for reading the weights, and more for each token and for its depth."""

    tokens_per_gap: float
    doubling_depth: float

    def cost(self, step):
        pairs = zip(step.query_lens, step.cached_lens, strict=True)
        work = sum(new * (1 + (old + new / 2) / self.doubling_depth) for new, old in pairs)
        return 1 + work / self.tokens_per_gap


SMALL_ON_CPU, LARGE_ON_CPU, CARD = Speed(12, 800), Speed(2, 20_000), Speed(200, 20_000)


class Counting(Sequence):
    def consume(self, position, rows):
        self.request.times.append(self.request.rig.now)
        self.is_finished = len(self.token_ids) == self.max_len
        self.token_ids = [*self.token_ids, 0]


class Call(Request):
    def __init__(self, rig, prompt_len, num_new, count):
        super().__init__([1] * prompt_len)
        self.rig, self.times, self.send = rig, [], lambda message: None
        for _ in range(count):
            max_len = prompt_len + num_new - 1
            sequence = Counting(self, max_len=max_len, wants_every_row=False, cache_salt=None)
            sequence.group = self
            self.sequences.append(sequence)

    def result(self):
        return None


class Rig:
    """An engine core, and its executor, which runs every replica's and stage's steps one by one."""

    lost = {}  # noqa: RUF012

    def __init__(self, speed, *, in_step, **settings):
        self.now, self.steps, self._queue, self._speed = 0, [], [], speed
        config = Config(model=SPEC, settings=Settings(enable_prefix_caching=False, **settings))
        self.core = core = EngineCore()
        core.executor, core.tracer = self, Tracer(self)
        core.model = ServedModel(None, config, 10_000, self, core.outputs, in_lockstep=in_step)

    @property
    def is_idle(self):
        return all(each.is_idle for each in self.core.model.schedulers.values())

    def step(self):
        self.core.step(self.core.model)

    def submit(self, replica, step):
        self._queue.append((replica, step))

    def collect(self, wait_s):
        if not self._queue:
            return []
        replica, step = self._queue.pop(0)
        self.steps.append(step)
        self.now += self._speed.cost(step)
        return [(replica, StepResult(np.zeros((len(step.rows), 1), np.float32)))]

    def call(self, prompt_len, num_new, count=1):
        self.core.model.add(call := Call(self, prompt_len, num_new, count))
        return call

    def run_until(self, condition):
        for _ in range(10_000):
            if condition():
                return
            self.step()
        raise AssertionError("it never finished")


@pytest.fixture
def make_rig(monkeypatch):
    def make_rig(speed, *, in_step=False, **settings):
        monkeypatch.setattr(scheduler, "Pacer", lambda: Pacer(lambda: rig.now))
        rig = Rig(speed, in_step=in_step, **settings)
        return rig

    return make_rig


def interrupt(rig, prompt_len, after=10):
    """Return a stream's longest gap beside a prompt, and the time that the prompt took."""
    stream = rig.call(20, 10_000)
    rig.run_until(lambda: len(stream.times) >= after)
    started, long = rig.now, rig.call(prompt_len, 1)
    rig.run_until(lambda: long.times and stream.times[-1] > long.times[0])
    for each in rig.core.model.schedulers.values():
        each.abort(stream)
    return np.diff(stream.times).max(), long.times[0] - started


def time_alone(rig, prompt_len):
    long = rig.call(prompt_len, 1)
    rig.run_until(lambda: long.times)
    return rig.now


@pytest.mark.parametrize("speed", [SMALL_ON_CPU, LARGE_ON_CPU, CARD], ids=str)
@pytest.mark.parametrize("prompt_len", [2000, 8000])
@pytest.mark.parametrize("after", [1, 10])
def test_a_stream_hardly_stalls_and_the_prompt_hardly_slows(make_rig, speed, prompt_len, after):
    longest_gap, seconds = interrupt(make_rig(speed), prompt_len, after)
    assert longest_gap < 30 * (1 + 1 / speed.tokens_per_gap)
    assert seconds < 1.1 * time_alone(make_rig(speed), prompt_len) + 6


@pytest.mark.parametrize(
    "layout", [{"pipeline_parallel_size": 2}, {"data_parallel_size": 2, "in_step": True}], ids=str
)
def test_a_prompt_in_another_stage_or_a_replica_in_step_is_cut_too(make_rig, layout):
    longest_gap, _ = interrupt(make_rig(SMALL_ON_CPU, **layout), 4000)
    assert longest_gap < 50


def test_a_card_that_is_quick_enough_reaches_full_steps(make_rig):
    interrupt(rig := make_rig(CARD), 8000)
    sizes = [len(step.token_ids) for step in rig.steps if len(step.token_ids) > 20]
    assert max(sizes) == 2048
    assert len(sizes) <= 6  # Alone it takes four.


def test_a_lone_caller_gets_full_steps_even_beside_its_own_decodes(make_rig):
    rig = make_rig(SMALL_ON_CPU)
    rig.call(1500, 5, count=4)
    rig.run_until(lambda: rig.is_idle)
    assert [len(step.token_ids) for step in rig.steps[:2]] == [2048, 2048]


def test_the_slow_steps_of_an_earlier_crowd_are_not_taken_for_a_streams_usual_gap(make_rig):
    rig = make_rig(SMALL_ON_CPU)
    rig.call(2, 12, count=200)
    rig.run_until(lambda: rig.is_idle)
    assert interrupt(rig, 2000, after=1)[0] < 25


@pytest.mark.parametrize("num_clients", [16, 160])
def test_clients_that_arrive_together_lose_little_throughput(make_rig, num_clients):
    together, apart = make_rig(SMALL_ON_CPU), make_rig(SMALL_ON_CPU)
    together.call(128, 128, count=num_clients)
    for number in range(num_clients):
        apart.call(128, 128)
        if number == 0:
            apart.step()
    for rig in together, apart:
        rig.run_until(lambda rig=rig: rig.is_idle)
    assert apart.now < 1.04 * together.now


def test_one_very_slow_step_does_not_slow_the_prompt_for_good():
    now = 0
    pacer = Pacer(lambda: now)

    def run(count, seconds):
        nonlocal now
        stop = pacer.start([(0, 1), (0, count)], num_decoding=1)
        now += seconds
        stop()
        return pacer.allowance(1).take(0, 2048)

    for _ in range(3):
        run(1, 1)
    count = run(100, 10_000)
    assert count == 2
    for _ in range(2):
        count = run(count, 1 + count / 100)
    assert count > 300


def test_a_step_in_lockstep_that_has_already_finished_is_not_waited_for(make_rig):
    rig = make_rig(CARD, in_step=True, data_parallel_size=2)
    call, waits, collect = rig.call(20, 2), [], rig.collect
    rig.step()  # One replica finishes.
    rig.core._poll()  # The other does, just as a request or a command arrives.
    rig.collect = lambda wait_s: waits.append(wait_s) or collect(wait_s)
    rig.step()
    assert (len(call.times), waits) == (1, [0])
