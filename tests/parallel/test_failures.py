"""Ranks that die, fail or stop, and replicas that go on without them."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bedplate import BedplateError, Engine, EngineError, ModelError
from parallel.helpers import (
    ENDLESS,
    PROMPTS,
    SCORED,
    SMALL,
    answers,
    descendants,
    is_running,
    pids_of,
    saboteur,
    wait_until,
)
from support.marks import slow

PROMISED_S = 10
TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}


def seconds_since_sabotage(warnings):
    [when] = [line.rpartition(" ")[2] for line in warnings if "saboteur: " in line]
    return time.time() - float(when)


@pytest.mark.parametrize(
    ("sizes", "order", "words"),
    [
        (TENSOR, "1.step.kill", "rank 1 .* signal 9"),
        (PIPELINE, "0.step.raise", "sabotaged step.* rank 0"),
        (TENSOR, "1.step.stop", "rank 1 .* timed out.* no sign of life"),
        slow(PIPELINE, "1.step.hang", "rank 1 .* timed out.* 4 s"),
    ],
    ids=str,
)
def test_every_caller_hears_which_rank_failed(llama, tmp_path, warnings, sizes, order, words):
    settings = {**sizes, **SMALL, "distributed_timeout_seconds": 4}
    with (
        ThreadPoolExecutor() as threads,
        Engine(llama, plugins=[saboteur(tmp_path)], **settings) as engine,
    ):
        pids, stream = pids_of(engine), engine.stream([1], ENDLESS)
        next(stream)
        (tmp_path / order).touch()
        for caller in [threads.submit(list, stream), threads.submit(answers, engine)]:
            with pytest.raises(EngineError, match=words):
                caller.result(60)
        assert seconds_since_sabotage(warnings) < PROMISED_S
        assert engine.closed
        assert not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("order", "words"),
    [("1.environment.raise", "sabotaged.* rank 1"), ("0.dummy.kill", "rank 0 .* signal 9")],
)
def test_a_rank_that_fails_at_the_start_is_named(llama, tmp_path, warnings, order, words):
    (tmp_path / order).touch()
    with pytest.raises(BedplateError, match=words):
        Engine(llama, plugins=[saboteur(tmp_path)], **TENSOR, **SMALL)
    assert seconds_since_sabotage(warnings) < PROMISED_S


@pytest.mark.slow
def test_a_rank_that_hangs_in_a_wake_times_out(llama, tmp_path, monkeypatch):
    settings = {**TENSOR, **SMALL, "distributed_timeout_seconds": 3}
    with Engine(llama, plugins=[saboteur(tmp_path)], **settings) as engine:
        engine.sleep()
        monkeypatch.setattr("bedplate.executor.handle._SILENCE_S", 3)
        (tmp_path / "1.allocate.hang").touch()
        with pytest.raises(BedplateError, match=r"rank 1 .* timed out"):
            engine.wake()


def test_a_busy_pipeline_closes_cleanly(llama, tmp_path, warnings):
    with Engine(llama, plugins=[saboteur(tmp_path)], **PIPELINE, **SMALL) as engine:
        (tmp_path / "1.step.dawdle").touch()
        streams = [engine.stream([token], ENDLESS) for token in range(4)]
        wait_until(lambda: not (tmp_path / "1.step.dawdle").exists())
    with pytest.raises(EngineError, match="is closed"):
        list(streams[0])
    assert [line for line in warnings if "saboteur" not in line and "share" not in line] == []


@pytest.mark.slow
def test_a_batch_loses_no_line_with_a_replica(llama, tmp_path):
    (tmp_path / "in").write_text('{"prompt": "Hi", "ignore_eos": true}\n' * 200)
    flags = "--data-parallel-size 2 --max-num-seqs 4 --max-tokens 40"
    command = [sys.executable, "-m", "bedplate", "batch", llama, "-i", "in", "-o", "out"]
    with subprocess.Popen([*command, *flags.split()], cwd=tmp_path) as batch:
        wait_until(lambda: (tmp_path / "out").exists() and (tmp_path / "out").stat().st_size)
        os.kill(descendants(batch.pid)[0], signal.SIGKILL)
    assert batch.returncode == 0
    assert len((tmp_path / "out").read_text().splitlines()) == 200


def test_no_worker_outlives_a_driver_that_is_killed(llama):
    script = (
        "import sys; from bedplate import Engine\n"
        "engine = Engine(sys.argv[1], tensor_parallel_size=2)\n"
        "print(*(plan.facts['process'].split()[0] for plan in engine.plan.ranks), flush=True)\n"
        "while True: engine.generate([1])"
    )
    with subprocess.Popen([sys.executable, "-c", script, llama], stdout=subprocess.PIPE) as driver:
        pids = list(map(int, driver.stdout.readline().split()))
        os.kill(pids[1], signal.SIGSTOP)
        driver.kill()
    assert len(pids) == 2
    wait_until(lambda: not any(map(is_running, pids)))


def test_replicas_share_the_load_and_outlive_each_other(llama, checkpoint, tmp_path):
    with Engine(llama, **SMALL) as alone:
        expected = answers(alone)
    sizes = {"data_parallel_size": 2, **TENSOR}
    with Engine(llama, plugins=[saboteur(tmp_path)], **sizes, **SMALL) as engine:
        before = answers(engine)
        assert [[x.token_id for x in each] for each in before] == [
            [x.token_id for x in each] for each in expected
        ]
        total_blocks, pids = engine.stats().total_blocks, pids_of(engine)

        steps = engine.stats().counters["steps of 2"]
        with engine.stream([1], ENDLESS) as first:
            engine.generate(PROMPTS[0], SCORED)
            assert engine.stats().counters["steps of 2"] == steps + SCORED.max_tokens
            second = engine.stream([1], ENDLESS)
            (tmp_path / "1.step.kill").touch()
            with pytest.raises(EngineError, match=r"Replica 0 failed.* rank 1 .* signal 9"):
                list(first)
        assert len(list(second)) == ENDLESS.max_tokens
        assert [is_running(pid) for pid in pids] == [False, False, True, True]
        assert (engine.stats().total_blocks, engine.stats().used_blocks) == (total_blocks // 2, 0)

        engine.sleep()
        engine.wake()
        engine.save_sharded_state(tmp_path / "saved")
        engine.load(checkpoint("gpt2"))
        engine.load(tmp_path / "saved")
        assert answers(engine) == before

        os.kill(pids[3], signal.SIGKILL)
        wait_until(lambda: engine.closed)
        with pytest.raises(EngineError, match="rank 3"):
            answers(engine)


@pytest.mark.slow
def test_a_lost_replica_restarts_while_the_other_serves(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    sizes = {"data_parallel_size": 2, **TENSOR}
    with Engine(folder, **sizes, **SMALL) as engine, ThreadPoolExecutor() as threads:
        before, total_blocks, pids = answers(engine), engine.stats().total_blocks, pids_of(engine)
        os.kill(pids[1], signal.SIGKILL)
        wait_until(lambda: engine.stats().lost_replicas)
        restart, num_answered = threads.submit(engine.restart_replicas), 0
        while not restart.done():
            assert answers(engine) == before
            num_answered += 1
        restart.result()
        assert num_answered > 1
        assert (engine.stats().lost_replicas, engine.stats().total_blocks) == (0, total_blocks)

        os.kill(pids[2], signal.SIGKILL)  # Only the new one is left.
        wait_until(lambda: engine.stats().lost_replicas)
        engine.sleep()
        with pytest.raises(EngineError, match="during a sleep"):
            engine.restart_replicas()
        engine.wake()
        assert answers(engine) == before
        os.utime(folder / "model.safetensors")
        with pytest.raises(ModelError, match="replicas would differ"):
            engine.restart_replicas()
        pids = pids_of(engine)
    assert not any(map(is_running, pids))
