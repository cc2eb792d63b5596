"""The scheduler drives a fake model whose cache records which prefix was written where."""

from array import array
from collections import Counter
from dataclasses import replace
from itertools import chain
from random import Random
from unittest.mock import patch

import numpy as np
import pytest

from bedplate import Ticket
from bedplate.engine.pacing import Allowance, Price
from bedplate.engine.request import Request, Sequence
from bedplate.engine.scheduler import Scheduler
from bedplate.plugin import AttentionSpec, Config, ModelSpec, Settings, ShortConvSpec

SPEC = ModelSpec(
    architecture="Fake",
    dtype="float32",
    vocab_size=3,
    hidden_size=1,
    intermediate_size=1,
    max_positions=200,
    layers=(),
    norm_eps=0,
    activation="silu",
)


def next_token(prefix):
    return hash(tuple(prefix)) % SPEC.vocab_size


def tokens(count):
    """An allowance of this many prompt tokens."""
    return Allowance(count, Price(seconds=1, depth=SPEC.max_positions), min_tokens=1)


class Order(Request):
    def result(self):
        return None


class Job(Sequence):
    """The one sequence of its request. A row of its logits holds an index into `prefixes`."""

    def __init__(self, prompt, num_new, scores=False, salt=None, group=None, priority=0):
        max_len = len(prompt) + num_new - 1
        request = Order(list(prompt))
        super().__init__(request, max_len=max_len, wants_every_row=scores, cache_salt=salt)
        request.sequences.append(self)
        self.group = self if group is None else group
        self.salt, self.ticket = salt, Ticket(priority)
        self.expected = list(prompt)
        for _ in range(num_new):
            self.expected.append(next_token(self.expected))
        self.owed = range(0 if scores else len(prompt) - 1, len(self.expected) - 1)
        self.delivered = []
        self.prefixes = []

    def consume(self, position, rows):
        for row in rows:
            prefix = self.prefixes[int(row[0])]
            assert list(prefix) == self.expected[: len(prefix)]
            self.delivered.append(len(prefix) - 1)
            if len(prefix) == len(self.token_ids):
                self.token_ids.append(next_token(prefix))
        self.is_finished = self.token_ids == self.expected


def attention(window=None):
    return AttentionSpec(num_heads=1, num_kv_heads=1, head_size=1, scale=1, sliding_window=window)


RECURRENT = ShortConvSpec(conv_size=1, conv_width=2)


def configure(layers, **settings):
    return Config(
        model=replace(SPEC, layers=tuple(layers)),
        settings=Settings(**{"block_size": 4} | settings),
        features=frozenset({"cache-groups", "state-snapshots"}),
    )


class Simulation:
    def __init__(self, num_blocks=1000, max_idle_blocks=None, layers=(), **settings):
        self.config = configure(layers, **settings)
        self.states = {}
        self.outputs = []
        self.scheduler = Scheduler(
            self.config, num_blocks, self.outputs, max_idle_blocks=max_idle_blocks
        )
        self.cache = {}
        self.salts = {}
        self.num_computed = 0

    @property
    def waiting(self):
        callers = sorted(self.scheduler.callers, key=lambda caller: caller.turn)
        return [job for caller in callers for job in caller.waiting]

    def add(self, *args, **kwargs):
        job = Job(*args, **kwargs)
        self.scheduler.add(job.request)
        return job

    def step(self, allowance=None):
        pick = self.scheduler._pick_chunks
        with patch.object(self.scheduler, "_pick_chunks", lambda paced: pick(allowance)):
            step = self.scheduler.schedule()
        chunks = self.scheduler.in_flight[0].chunks
        self.check_budgets(step)
        self.check_holders()
        self.check_salts(chunks)
        prefixes = self.forward(step, chunks)
        for chunk in chunks:
            chunk.sequence.prefixes = prefixes
        assert len(step.rows) == sum(chunk.num_rows for chunk in chunks)
        self.scheduler.update(np.array(step.rows, np.float32)[:, None])
        assert all(result is None for _, result in self.outputs), "a job failed"
        self.outputs.clear()
        self.num_computed += len(step.token_ids)
        return step

    def forward(self, step, chunks):
        """Return the prefix that each token sees, having checked the cache and the state for it."""
        size, groups = self.config.settings.block_size, self.config.cache_groups
        for source, target in step.state_copies:
            self.states[target] = self.states[source]
        tokens, prefixes = iter(step.token_ids), []
        for (job, *_), cached, count, slot in zip(
            chunks, step.cached_lens, step.query_lens, step.state_slots, strict=True
        ):
            prefix = tuple(job.expected[:cached])
            if self.config.num_state_slots and cached:
                assert self.states[slot] == (job.salt, prefix), "the state is another context's"
            for _ in range(count):
                prefix += (next(tokens),)
                prefixes.append(prefix)
            self.states[slot] = job.salt, prefix
        all_tables = [step.block_tables, *step.group_tables]
        holders = Counter(block for tables in all_tables for block in chain(*tables))
        for number, (group, tables) in enumerate(zip(groups, all_tables, strict=True)):
            for (job, *_), cached, table in zip(chunks, step.cached_lens, tables, strict=True):
                for position in range(max(0, cached - (group.window or 999) + 1), cached):
                    stored = self.cache[table[position // size] * size + position % size]
                    wanted = number, tuple(job.expected[: position + 1])
                    assert stored == wanted, "the cache holds another context"
            slots = replace(step, block_tables=tables).slots(size)
            assert all(holders[slot // size] == 1 for slot in slots), "a shared block was written"
            self.cache.update((slot, (number, x)) for slot, x in zip(slots, prefixes, strict=True))
        return prefixes

    def check_budgets(self, step):
        settings = self.config.settings
        assert 1 <= len(step.query_lens) <= settings.max_num_seqs
        assert min(step.query_lens) >= 1
        assert len(step.token_ids) <= settings.max_num_batched_tokens
        assert len(step.rows) <= self.config.max_rows
        assert len(self.scheduler.running) <= settings.max_num_seqs
        left_out = [job for job in self.scheduler.running if not job.in_flight]
        assert all(job.num_uncomputed > 1 for job in left_out), "a decode was stalled"
        if not settings.enable_chunked_prefill:
            ends = map(sum, zip(step.cached_lens, step.query_lens, strict=True))
            assert sorted(ends) == sorted(len(job.token_ids) for job in self.scheduler.running)

    def check_holders(self):
        held = {block for job in self.scheduler.running for block in chain(*job.tables)}
        held.discard(self.scheduler.cache.pool.num_blocks)
        assert len(held) == self.scheduler.cache.pool.num_used
        assert all(0 <= block < self.scheduler.cache.pool.num_blocks for block in held)
        assert not any(job.tables for job in self.waiting)

    def check_salts(self, chunks):
        size = self.config.settings.block_size
        for job, start, end, _ in chunks:
            for table in job.tables:
                read = set(table[: start // size]) - {self.scheduler.cache.pool.num_blocks}
                assert all(self.salts[block] == job.salt for block in read), "a salt was crossed"
                self.salts.update(dict.fromkeys(table[start // size : -(-end // size)], job.salt))

    def shrink(self):
        if not (shrinkage := self.scheduler.cache.pool.shrink()):
            return
        size = self.config.settings.block_size
        for source, target in shrinkage.moves:
            self.salts[target] = self.salts[source]
            for row in range(size):
                self.cache[target * size + row] = self.cache[source * size + row]
        self.cache = {k: v for k, v in self.cache.items() if k < shrinkage.num_kept * size}

    def steps_until_first_token(self, job, beside=lambda: None):
        for count in range(1, 1000):
            beside()
            self.step()
            if job.delivered:
                return count
        raise AssertionError("it starved")

    def drain(self, most_steps=20_000):
        steps = []
        while not self.scheduler.is_idle:
            steps.append(self.step())
            assert len(steps) < most_steps
        return steps


@pytest.mark.parametrize("seed", range(400))
def test_every_row_is_delivered_once_from_the_right_context_and_no_block_leaks(seed):
    random = Random(seed)
    block_size, max_len = random.choice([1, 3, 4, 16]), random.choice([8, 30, 100])
    is_chunked = random.random() < 0.75
    kinds = [attention(), attention(1), attention(5), attention(16), RECURRENT]
    layers = random.choices(kinds, k=random.choice([0, 1, 2, 4]))
    settings = dict(  # noqa: C408
        max_state_snapshots=random.choice([1, 4, 16]),
        block_size=block_size,
        max_model_len=max_len,
        max_num_seqs=random.choice([1, 3, 64]),
        max_num_batched_tokens=random.choice([1, 5, 17, 200] if is_chunked else [max_len, 200]),
        enable_chunked_prefill=is_chunked,
        enable_prefix_caching=random.random() < 0.8,
    )
    num_blocks = configure(layers, **settings).blocks_held(max_len) * random.choice([1, 1, 2, 5])
    simulation = Simulation(num_blocks, random.choice([None, 0, 3]), layers, **settings)
    scheduler = simulation.scheduler
    stems = [random.choices(range(3), k=max_len) for _ in range(2)]
    jobs, aborted, groups = [], set(), [None, None, object(), object()]
    for _ in range(100):
        if random.random() < 0.15:
            length = random.randrange(1, max_len)
            shared = random.randint(0, length)
            prompt = random.choice(stems)[:shared] + random.choices(range(3), k=length - shared)
            caller = {"group": random.choice(groups), "salt": random.choice([None, None, "a", "b"])}
            caller["priority"] = random.choice([0, 1, -1]) if seed % 2 else 0
            for _ in range(random.choice([1, 1, 3])):
                num_new = random.randint(1, max_len - length)
                jobs.append(simulation.add(prompt, num_new, random.random() < 0.2, **caller))
        if jobs and random.random() < 0.05:
            aborted.add(victim := random.choice(jobs))
            scheduler.abort(victim.request)
        if scheduler.is_idle:
            simulation.shrink()
        else:
            simulation.step(random.choice([None, tokens(random.choice([0, 3, 20]))]))
    simulation.drain()

    for job in jobs:
        count = len(job.delivered) if job in aborted else None
        assert job.delivered == list(job.owed)[:count]
    assert scheduler.cache.pool.num_used == 0
    assert {scheduler.cache.pool.allocate() for _ in range(num_blocks)} == set(range(num_blocks))


@pytest.mark.parametrize("layers", [[RECURRENT, attention()], [attention(9), attention()]])
@pytest.mark.parametrize("kept", [100, 97, 130], ids=["prompt", "less its opening", "and reply"])
def test_a_second_turn_computes_its_new_tokens_and_less_than_a_block(layers, kept):
    simulation = Simulation(layers=layers, block_size=16)
    first = simulation.add(Random(0).choices(range(3), k=100), 31)
    simulation.drain()
    second = simulation.add([*first.expected[:kept], (first.expected[kept] + 1) % 3, 0], 1)
    simulation.drain()
    assert second.num_reused == kept // 16 * 16


def test_a_recurrent_model_learns_where_conversations_part():
    simulation, system = Simulation(layers=[RECURRENT, attention()]), [0] * 62
    jobs = [simulation.add([*system, *[1] * count, *[2] * 60], 2) for count in (1, 2, 3)]
    simulation.drain()
    assert [job.num_reused for job in jobs] == [0, 0, 60]


def test_a_long_reply_does_not_evict_the_snapshots_of_others():
    simulation = Simulation(layers=[RECURRENT], max_state_snapshots=5)
    simulation.add([1] * 41, 1)
    simulation.drain()
    simulation.add([2] * 41, 150)
    simulation.drain()
    again = simulation.add([1] * 41, 1)
    simulation.drain()
    assert again.num_reused == 40


def test_a_history_that_was_computed_again_is_the_last_to_be_evicted():
    simulation = Simulation(60, layers=[RECURRENT, attention()], max_state_snapshots=6)

    def ask(prompt):
        job = simulation.add(prompt, 1)
        simulation.drain()
        return job.num_reused

    ask([0] * 41)
    for start in range(3):  # These evict its snapshots, and none of its blocks.
        ask([1, start] + [1] * 19)
    assert ask([0] * 41) == 0
    ask([2] * 141)
    assert ask([0] * 45) == 40


@pytest.mark.parametrize("is_chunked", [True, False])
def test_a_long_prompt_is_not_starved_by_endless_short_ones(is_chunked):
    simulation = Simulation(25, max_num_batched_tokens=100, enable_chunked_prefill=is_chunked)
    for _ in range(5):
        simulation.add([0, 1], 10)
    long = simulation.add([2] * 99, 1)
    for _ in range(12):
        simulation.add([1, 1], 10)
        simulation.step()
    assert long.token_ids == long.expected


def test_decodes_go_on_beside_each_chunk_of_a_long_prompt():
    simulation = Simulation(max_num_batched_tokens=11)
    simulation.add([0], 50)
    simulation.step()
    simulation.add([1] * 35, 2)
    assert [simulation.step().query_lens for _ in range(5)] == [[1, 10]] * 3 + [[1, 5], [1, 1]]


def test_scoring_is_chunked_by_rows_and_takes_no_prefix_hits():
    simulation = Simulation(max_num_seqs=2)
    simulation.add([1] * 150, 1)
    simulation.drain()
    job = simulation.add([1] * 150, 1, scores=True)
    assert [len(step.rows) for step in simulation.drain()] == [64, 64, 22]
    assert job.num_reused == 0


def test_a_wholly_cached_prompt_still_computes_its_last_block():
    simulation = Simulation()
    simulation.add([1] * 12, 1)
    simulation.drain()
    job = simulation.add([1] * 12, 1)
    assert simulation.step().query_lens == [4]
    assert job.num_reused == 8


@pytest.mark.parametrize("group", [None, "one call"])
def test_siblings_compute_their_prompt_once_and_hold_up_nobody(group):
    simulation = Simulation()
    for token in range(3):
        for _ in range(4):
            simulation.add([token] * 41, 2, group=group)
    assert simulation.step().query_lens == [41] * 3
    assert simulation.step().query_lens == [1] * 12


def test_a_full_cache_preempts_the_youngest_without_thrashing():
    simulation = Simulation(16, block_size=16, enable_prefix_caching=False)
    jobs = [simulation.add([index] * 6, 100) for index in range(8)]
    while not simulation.scheduler.num_preemptions:
        simulation.step()
    assert simulation.scheduler.running + simulation.waiting == jobs
    simulation.drain()
    assert simulation.scheduler.num_preemptions <= 2 * len(jobs)
    assert simulation.num_computed < 2 * sum(len(job.expected) for job in jobs)


def test_a_blocked_queue_is_not_searched_at_every_step(monkeypatch):
    simulation = Simulation(30)
    simulation.add([0], 100)
    simulation.add([1] * 119, 1)
    simulation.step()
    monkeypatch.setattr(simulation.scheduler.cache.pool, "find", None)
    assert [simulation.step().query_lens for _ in range(50)] == [[1]] * 50


def test_an_allowance_limits_the_prompts_of_a_step_but_not_its_decodes():
    simulation = Simulation()
    for _ in range(3):
        simulation.add([0], 50)
    assert simulation.step(tokens(0)).query_lens == [1] * 3
    simulation.add([1] * 15, 1)
    simulation.add([2] * 15, 1)
    chunks = [simulation.step(tokens(count)).query_lens[3:] for count in (0, 10, 10, 10)]
    assert chunks == [[1], [10], [4, 6], [9]]


@pytest.mark.parametrize("is_chunked", [True, False])
@pytest.mark.parametrize("seats", [1, 256])
def test_one_word_does_not_wait_for_another_callers_512_inputs(is_chunked, seats):
    simulation = Simulation(
        max_num_batched_tokens=100,
        max_num_seqs=seats,
        enable_chunked_prefill=is_chunked,
        enable_prefix_caching=False,
    )
    for _ in range(512):
        simulation.add([1] * 30, 1, scores=True, group="many")
    simulation.step()
    assert simulation.steps_until_first_token(simulation.add([2, 2], 1)) <= 2


def test_two_callers_with_many_prompts_get_equal_shares():
    simulation = Simulation(max_num_seqs=6, enable_prefix_caching=False)
    first = [simulation.add([1] * 9, 7, group="first") for _ in range(100)]
    simulation.step()
    second = [simulation.add([2] * 9, 7, group="second") for _ in range(100)]
    for _ in range(70):
        simulation.step()
    counts = [sum(len(job.delivered) for job in jobs) for jobs in (first, second)]
    assert abs(counts[0] - counts[1]) <= 14
    assert simulation.scheduler.num_preemptions == 3


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_seqs": 8},
        {"max_num_batched_tokens": 8},
        {"num_blocks": 30},
        {"max_num_batched_tokens": 9, "enable_chunked_prefill": False},
    ],
    ids=["seats", "tokens", "blocks", "whole prompts"],
)
def test_a_newcomer_displaces_choices_that_have_taken_everything(settings):
    simulation = Simulation(**settings)
    choices = [simulation.add([1], 8, group="n") for _ in range(10)]
    choices += [simulation.add([1], 100, group="n") for _ in range(20)]
    for _ in range(30):
        simulation.step()
    newcomer = simulation.add([2, 2], 3)
    assert simulation.steps_until_first_token(newcomer) <= 2
    assert not simulation.scheduler.is_idle
    while not all(job.token_ids == job.expected for job in choices[:12]):
        simulation.step()


@pytest.mark.parametrize(
    "settings", [{"max_num_seqs": 1}, {"num_blocks": 4}], ids=["seat", "blocks"]
)
def test_the_most_urgent_runs_first_and_preempts_the_rest(settings):
    simulation = Simulation(enable_prefix_caching=False, **settings)
    background = simulation.add([1] * 9, 6, priority=5)
    simulation.step()
    usual, urgent = simulation.add([2] * 9, 3), simulation.add([0] * 9, 3, priority=-1)
    assert usual.ticket.started is None
    finished = []
    while not simulation.scheduler.is_idle:
        simulation.step()
        finished += [x for x in (background, usual, urgent) if x.is_finished and x not in finished]
    assert finished == [urgent, usual, background]
    assert simulation.scheduler.num_preemptions == 1
    assert background.ticket.started <= urgent.ticket.started <= usual.ticket.started


def test_the_caller_with_most_sequences_loses_one_when_the_cache_fills():
    simulation = Simulation(30, enable_prefix_caching=False)
    for _ in range(4):
        simulation.add([1], 60, group="n")
    simulation.step()
    youngest = simulation.add([2], 60)
    for _ in range(30):
        simulation.step()
    assert simulation.scheduler.num_preemptions
    assert len(youngest.delivered) == 30


def test_a_short_prompt_overtakes_a_long_one_which_still_gets_every_other_step():
    simulation = Simulation(max_num_batched_tokens=10, enable_prefix_caching=False)
    long = simulation.add([1] * 190, 1)
    simulation.step()
    assert simulation.steps_until_first_token(simulation.add([2] * 10, 1)) <= 2
    left = long.num_uncomputed
    count = simulation.steps_until_first_token(long, lambda: simulation.add([2] * 10, 1))
    assert count <= 2 * left / 10


def test_equally_long_prompts_finish_one_after_another():
    simulation = Simulation(max_num_batched_tokens=10)
    jobs = [simulation.add([token] * 50, 1) for token in range(3)]
    assert [simulation.steps_until_first_token(job) for job in jobs] == [5, 5, 5]


@pytest.mark.parametrize("seed", range(30))
def test_nobody_waits_for_ever_behind_endless_newcomers(seed):
    random = Random(seed)
    is_chunked = random.random() < 0.7
    simulation = Simulation(
        random.choice([10, 25]),
        max_num_seqs=random.choice([1, 2, 8]),
        max_num_batched_tokens=random.choice([3, 16, 40]) if is_chunked else 40,
        enable_chunked_prefill=is_chunked,
    )

    def call(longest):
        group, length = object(), random.randint(1, longest)
        prompts = [random.choices(range(3), k=length) for _ in range(random.choice([1, 3]))]
        return [simulation.add(each, random.randint(1, 4), group=group) for each in prompts]

    early, late = [job for _ in range(3) for job in call(36)], []
    for _ in range(3000):
        while len(simulation.scheduler.callers) < 6:
            late += call(4)
        simulation.step(random.choice([None, tokens(4)]))
        if all(job.token_ids == job.expected for job in early + late[:10]):
            return
    raise AssertionError("somebody starved")


def test_only_equal_salts_share_a_prompt_whether_cached_or_in_flight():
    simulation = Simulation()
    salts = [None, "a", "b"]
    jobs = [simulation.add([1] * 13, 1, salt=salt) for salt in salts * 2]
    assert simulation.step().query_lens == [13] * 3
    simulation.drain()
    jobs += [simulation.add([1] * 13, 1, salt=salt) for salt in ["a", "c", "\ud800"]]
    simulation.drain()
    assert [job.num_reused for job in jobs] == [0, 0, 0, 12, 12, 12, 12, 0, 0]


def test_a_salt_that_spells_a_block_does_not_stand_for_it():
    simulation = Simulation()
    simulation.add([1] * 4 + [2] * 9, 1)
    simulation.drain()
    job = simulation.add([2] * 9, 1, salt=array("q", [1] * 4).tobytes().decode())
    simulation.drain()
    assert job.num_reused == 0


def test_lone_requests_touch_few_blocks_and_a_long_conversation_still_hits():
    simulation, random = Simulation(max_idle_blocks=10), Random(0)

    def ask(prompt):
        job = simulation.add(prompt, 2)
        simulation.drain()
        return job

    for _ in range(200):
        ask(random.choices(range(3), k=13))
    assert max(simulation.salts) < 10 + 2 * 4
    history = random.choices(range(3), k=150)
    ask(history)
    for _ in range(4):
        ask(random.choices(range(3), k=13))
        known, history = len(history), history + random.choices(range(3), k=12)
        assert ask(history).num_reused == known // 4 * 4
