"""Transfers that take a while, and what happens to requests and blocks meanwhile."""

import random
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from bedplate import Engine, EngineError, SamplingParams
from bedplate.builtin import kv_folder
from bedplate.plugin import Manifest, hookimpl
from bedplate.plugin.experimental import KvConnector
from bedplate_cpu import device
from bedplate_cpu.host.cores import Cores
from models.harness import TOKEN_IDS
from parallel.helpers import SCORED, SMALL, wait_until

LONG, SHORT = TOKEN_IDS[:70], TOKEN_IDS[80:85]  # The short one fills no block.


class Gated(KvConnector):
    """Its loads, or its saves, wait at a gate. A load first spoils the blocks that it was given."""

    def __init__(self, task):
        self.task, self.gate, self.events = task, Future(), []

    def load(self, prefix, num_present, cache):
        if self.task == "load":
            for block in prefix.blocks[num_present:]:
                cache.write_block(0, block, *(x.fill_(9) for x in cache.read_block(0, block)))
            yield from self._wait()
        return 0

    def save(self, prefix, cache):
        if self.task == "save":
            yield from self._wait()

    def close(self):
        self.events.append("close")

    def _wait(self):
        self.events.append("wait")
        try:
            yield self.gate
            self.events.append("pass")
        except GeneratorExit:
            self.events.append("drop")
            raise


@pytest.fixture(params=["load", "save"])
def gated(request):
    return Gated(request.param)


@pytest.fixture
def start(llama, gated):
    class Supplier:
        manifest = Manifest(contract=1, name="gated")

        @hookimpl
        def bedplate_kv_connector(self):
            return gated

    return lambda **settings: Engine(
        llama, plugins=[Supplier()], kv_connector="gated", **SMALL | settings
    )


@pytest.fixture(scope="module")
def expected(llama):
    with Engine(llama, **SMALL) as engine:
        return engine.generate(LONG, SCORED)[0].logprobs


@pytest.mark.parametrize("task", ["read", "write"])
def test_other_requests_go_on_while_the_folder_is_slow(
    llama, tmp_path, monkeypatch, expected, task
):
    reached, gate = threading.Event(), threading.Event()
    plain = getattr(kv_folder.Folder, task)

    def slow(*arguments):
        reached.set()
        assert gate.wait(60)
        return plain(*arguments)

    monkeypatch.setattr(kv_folder.Folder, task, slow)
    shared = {"kv_connector": "folder", "options": {"folder.path": tmp_path}}
    with ThreadPoolExecutor() as threads, Engine(llama, **shared, **SMALL) as engine:
        held = threads.submit(engine.generate, LONG, SCORED)
        assert reached.wait(60)
        engine.generate(SHORT, SCORED)
        assert engine.stats().generated_tokens == SCORED.max_tokens  # None are the long one's.
        gate.set()
        assert held.result()[0].logprobs == expected
        assert len(list(tmp_path.glob("*.kv"))) == len(LONG) // 16
    assert not [each for each in threading.enumerate() if "folder" in each.name]


def test_the_choices_of_a_request_write_its_prompt_once(llama, tmp_path, monkeypatch):
    plain, written = kv_folder.Folder.write, []

    def slow(folder, key, *rest):
        time.sleep(0.02)
        written.append(key)
        return plain(folder, key, *rest)

    monkeypatch.setattr(kv_folder.Folder, "write", slow)
    with Engine(llama, kv_connector="folder", options={"folder.path": tmp_path}, **SMALL) as engine:
        engine.generate(LONG, SamplingParams(max_tokens=1, n=4))
    assert len(written) == len(LONG) // 16


@pytest.mark.slow
def test_a_program_that_leaves_its_engine_open_ends_without_a_warning(llama, tmp_path):
    script = f"""
from loguru import logger
from bedplate import Engine
options = {{"folder.path": {str(tmp_path)!r}}}
engine = Engine({str(llama)!r}, kv_connector="folder", options=options, **{SMALL})
logger.enable("bedplate")
"""
    ended = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=True
    )
    assert "WARNING" not in ended.stderr


@pytest.mark.parametrize(
    ("num_cores", "has_connector", "given", "threads"),
    [(8, True, None, 7), (7, True, None, 7), (8, False, None, 8), (8, True, 8, 8)],
)
def test_a_cpu_with_enough_cores_leaves_one_to_the_connector(
    llama, tmp_path, monkeypatch, num_cores, has_connector, given, threads
):
    cores = Cores(cpus=tuple(range(num_cores)), nodes=(0,), machine_nodes=1, quota=None)
    monkeypatch.setattr(device, "find_cores", lambda *_, **__: cores)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    options = {"cpu.threads": given} | ({"folder.path": tmp_path} if has_connector else {})
    connector = "folder" if has_connector else None
    with Engine(llama, kv_connector=connector, options=options, **SMALL) as engine:
        assert engine.plan.facts["threads"].startswith(f"{threads} (")


def test_an_abort_drops_the_transfer_and_frees_its_blocks(start, gated, expected):
    with start() as engine:
        with engine.stream(LONG, SCORED):
            wait_until(lambda: gated.events)
        engine.sleep()
        assert gated.events == ["wait", "drop"]
        engine.wake()
        assert engine.stats().used_blocks == 0
        gated.gate.set_result(None)
        assert engine.generate(LONG, SCORED)[0].logprobs == expected


def test_a_preempted_sequence_begins_its_transfer_again(start, gated, expected):
    growing = SamplingParams(max_tokens=120, ignore_eos=True)
    with start() as engine:
        eight_blocks = engine.plan.cache_cost.total_bytes(8)
    gated.events.clear()
    with ThreadPoolExecutor() as threads, start(kv_cache_memory_bytes=eight_blocks) as engine:
        both = threads.submit(engine.generate, [SHORT, LONG], [growing, SCORED])
        wait_until(lambda: len(gated.events) == 3)
        gated.gate.set_result(None)
        assert both.result()[1].logprobs == expected
        assert gated.events == ["wait", "drop", "wait", "pass"]
        assert (engine.stats().preemptions, engine.stats().used_blocks) == (1, 0)


def test_a_transfer_that_stalls_costs_a_warning(start, gated, expected, warnings):
    gated.timeout_s = 0.05
    with start() as engine:
        assert engine.generate(LONG, SCORED)[0].logprobs == expected
        assert engine.stats().used_blocks == 0
    assert gated.events == ["wait", "drop", "close"]
    assert f"failed to {gated.task} a prompt: TimeoutError" in warnings[0]


def test_closing_drops_the_transfer_before_the_connector(start, gated):
    with ThreadPoolExecutor() as threads:
        with start() as engine:
            held = threads.submit(engine.generate, LONG, SCORED)
            wait_until(lambda: gated.events)
        with pytest.raises(EngineError, match="closed"):
            held.result()
    assert gated.events == ["wait", "drop", "close"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"speculative": "ngram"},
        {"enable_chunked_prefill": False, "max_num_batched_tokens": 128},
        {"enable_prefix_caching": False, "pipeline_parallel_size": 2},
    ],
    ids=str,
)
def test_crowds_and_aborts_in_a_small_cache_change_no_answer(llama, tmp_path, settings):
    chance, params = random.Random(0), SamplingParams(max_tokens=30, temperature=0, ignore_eos=True)
    prompts = [TOKEN_IDS[chance.randrange(8) :][: chance.randrange(1, 90)] for _ in range(60)]
    with Engine(llama, **SMALL) as engine:
        expected = [each.token_ids for each in engine.generate(prompts, params)]
        size = engine.plan.cache_cost.total_bytes(12) // settings.get("pipeline_parallel_size", 1)
    shared = {"kv_connector": "folder", "options": {"folder.path": tmp_path}}
    with Engine(llama, kv_cache_memory_bytes=size, **shared, **SMALL | settings) as engine:

        def ask(prompt):
            with engine.stream(prompt[::-1], params):
                time.sleep(chance.random() / 100)
            return engine.generate(prompt, params)[0].token_ids

        with ThreadPoolExecutor(6) as threads:
            assert list(threads.map(ask, prompts)) == expected
        stats = engine.stats()
    assert (stats.used_blocks, stats.preemptions > 0, stats.cached_tokens > 0) == (0, True, True)
