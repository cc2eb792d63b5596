"""The scheduler drives a fake model whose cache records which prefix was written where."""

from collections import Counter
from random import Random

import pytest

from bedplate.engine.scheduler import Scheduler
from bedplate.engine.sequence import SequenceState
from bedplate.plugin import Config, ModelSpec, Settings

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


class Job(SequenceState):
    def __init__(self, prompt, num_new, scores=False):
        super().__init__(prompt, max_len=len(prompt) + num_new - 1, wants_every_row=scores)
        self.expected = list(prompt)
        for _ in range(num_new):
            self.expected.append(next_token(self.expected))
        self.owed = range(0 if scores else len(prompt) - 1, len(self.expected) - 1)
        self.delivered = []


class Simulation:
    def __init__(self, num_blocks=1000, **settings):
        self.config = Config(model=SPEC, settings=Settings(**{"block_size": 4} | settings))
        self.scheduler = Scheduler(self.config, num_blocks)
        self.cache = {}
        self.num_computed = 0

    def add(self, *args, **kwargs):
        job = Job(*args, **kwargs)
        self.scheduler.add(job)
        return job

    def step(self):
        chunks = self.scheduler.schedule()
        step = self.scheduler.build_step(chunks)
        self.check_budgets(step)
        self.check_holders()
        prefixes = self.forward(step)
        rows = iter([prefixes[row] for row in step.rows])
        self.scheduler.commit(chunks)
        for job, _, _, num_rows in chunks:
            for prefix in (next(rows) for _ in range(num_rows)):
                assert list(prefix) == job.expected[: len(prefix)]
                job.delivered.append(len(prefix) - 1)
                if len(prefix) == len(job.token_ids):
                    job.token_ids.append(next_token(prefix))
            if job.token_ids == job.expected:
                self.scheduler.remove(job)
        assert next(rows, None) is None
        self.num_computed += len(step.token_ids)
        return step

    def forward(self, step):
        """Return the prefix that each token sees, knowing nothing but the step and the cache."""
        size = self.config.settings.block_size
        slots = step.slots(size)
        holders = Counter(block for table in step.block_tables for block in table)
        assert all(holders[slot // size] == 1 for slot in slots), "a shared block was written"
        tokens, prefixes = iter(step.token_ids), []
        for cached, count, table in zip(
            step.cached_lens, step.query_lens, step.block_tables, strict=True
        ):
            prefix = ()
            for position in range(cached):
                stored = self.cache[table[position // size] * size + position % size]
                assert stored[:-1] == prefix, "the cache holds another context"
                prefix = stored
            for _ in range(count):
                prefix += (next(tokens),)
                prefixes.append(prefix)
        self.cache.update(zip(slots, prefixes, strict=True))
        return prefixes

    def check_budgets(self, step):
        settings = self.config.settings
        assert 1 <= len(step.query_lens) <= settings.max_num_seqs
        assert min(step.query_lens) >= 1
        assert len(step.token_ids) <= settings.max_num_batched_tokens
        assert len(step.rows) <= self.config.max_rows
        assert len(step.query_lens) == len(self.scheduler.running), "somebody was stalled"
        if not settings.enable_chunked_prefill:
            ends = map(sum, zip(step.cached_lens, step.query_lens, strict=True))
            assert list(ends) == [len(job.token_ids) for job in self.scheduler.running]

    def check_holders(self):
        held = {block for job in self.scheduler.running for block in job.blocks}
        assert len(held) == self.scheduler.pool.num_used
        assert all(0 <= block < self.scheduler.pool.num_blocks for block in held)
        assert not any(job.blocks for job in self.scheduler.waiting)

    def drain(self, most_steps=20_000):
        steps = []
        while not self.scheduler.is_idle:
            steps.append(self.step())
            assert len(steps) < most_steps
        return steps


@pytest.mark.parametrize("seed", range(150))
def test_every_row_is_delivered_once_from_the_right_context_and_no_block_leaks(seed):
    random = Random(seed)
    block_size, max_len = random.choice([1, 3, 4, 16]), random.choice([8, 30, 100])
    is_chunked = random.random() < 0.75
    num_blocks = -(-max_len // block_size) * random.choice([1, 1, 2, 5])
    simulation = Simulation(
        num_blocks,
        block_size=block_size,
        max_model_len=max_len,
        max_num_seqs=random.choice([1, 3, 64]),
        max_num_batched_tokens=random.choice([1, 5, 17, 200] if is_chunked else [max_len, 200]),
        enable_chunked_prefill=is_chunked,
        enable_prefix_caching=random.random() < 0.8,
    )
    scheduler = simulation.scheduler
    stems = [random.choices(range(3), k=max_len) for _ in range(2)]
    jobs, aborted = [], set()
    for _ in range(100):
        if random.random() < 0.15:
            length = random.randrange(1, max_len)
            shared = random.randint(0, length)
            prompt = random.choice(stems)[:shared] + random.choices(range(3), k=length - shared)
            for _ in range(random.choice([1, 1, 3])):
                num_new = random.randint(1, max_len - length)
                jobs.append(simulation.add(prompt, num_new, scores=random.random() < 0.2))
        if jobs and random.random() < 0.05:
            aborted.add(victim := random.choice(jobs))
            scheduler.remove(victim)
        if not scheduler.is_idle:
            simulation.step()
    simulation.drain()

    for job in jobs:
        count = len(job.delivered) if job in aborted else None
        assert job.delivered == list(job.owed)[:count]
    assert scheduler.pool.num_used == 0
    assert {scheduler.pool.allocate() for _ in range(num_blocks)} == set(range(num_blocks))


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


def test_siblings_compute_their_prompt_once_and_hold_up_nobody():
    simulation = Simulation()
    for token in range(3):
        for _ in range(4):
            simulation.add([token] * 41, 2)
    assert simulation.step().query_lens == [41] * 3
    assert simulation.step().query_lens == [1] * 12


def test_a_full_cache_preempts_the_youngest_without_thrashing():
    simulation = Simulation(16, block_size=16, enable_prefix_caching=False)
    jobs = [simulation.add([index] * 6, 100) for index in range(8)]
    while not simulation.scheduler.num_preemptions:
        simulation.step()
    assert simulation.scheduler.running + list(simulation.scheduler.waiting) == jobs
    simulation.drain()
    assert simulation.scheduler.num_preemptions <= 2 * len(jobs)
    assert simulation.num_computed < 2 * sum(len(job.expected) for job in jobs)


def test_a_blocked_queue_is_not_searched_at_every_step(monkeypatch):
    simulation = Simulation(30)
    simulation.add([0], 100)
    simulation.add([1] * 119, 1)
    simulation.step()
    monkeypatch.setattr(simulation.scheduler.pool, "find", None)
    assert [simulation.step().query_lens for _ in range(50)] == [[1]] * 50
