"""Real Ray clusters on loopback. Each driver is a process, since Ray's state is process-wide."""

import json
import os
import secrets
import socket
import subprocess
import sys
import textwrap
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from bedplate import DeviceError, Engine
from bedplate_ray.local import LOOPBACK_ONLY
from models.harness import TOKEN_IDS
from parallel.helpers import descendants, is_running, wait_until
from support.oracle import mean_kl, oracle_logits
from support.sockets import listening_addresses

PREAMBLE = """
import json, os, signal, sys, time
from bedplate import BedplateError, Engine, SamplingParams
from bedplate.plugin import WarmUp, hookimpl
model, tokens, options = json.loads(sys.argv[1])
def tell(value): print(json.dumps(value), flush=True)
def pids(engine): return [int(plan.facts["process"].split()[0]) for plan in engine.plan.ranks]
"""


def drive(script, model="", options=None, variables=None):
    arguments = json.dumps([str(model), TOKEN_IDS[:40], options or {}])
    command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(script), arguments]
    environment = {**os.environ, **(variables or {})}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def hear(driver):
    return json.loads(driver.stdout.readline())


@pytest.fixture(autouse=True)
def own_token(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture
def two_nodes():
    """Each has one CPU and one card, so two ranks need both."""
    script = """
        from ray.cluster_utils import Cluster
        cluster = Cluster()
        for card in "46":
            os.environ["ASCEND_RT_VISIBLE_DEVICES"] = card
            cluster.add_node(num_cpus=1, resources={"NPU": 1}, include_dashboard=False)
        tell(cluster.address)
        sys.stdin.read()
    """
    with TemporaryDirectory(dir="/tmp") as home, socket.socket() as deaf:
        # Even with reporting off, Ray would ask metadata servers where it is, and report once.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        deaf.bind(("127.0.0.1", 0))
        variables = {
            **LOOPBACK_ONLY,
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}",
        }
        with drive(script, variables=variables) as keeper:
            yield hear(keeper)


@pytest.mark.slow
def test_two_nodes_serve_one_model_and_a_killed_rank_is_named(checkpoint, two_nodes):
    script = """
        class Witness:
            @hookimpl
            def bedplate_warm_up(self):
                names = "RAY_NODE_ID", "RAY_RAYLET_PID", "ASCEND_RT_VISIBLE_DEVICES"
                return WarmUp(summary=json.dumps([os.environ.get(name) for name in names]))

        settings = dict(executor="ray", plugins=[Witness()], tensor_parallel_size=2)
        with Engine(model, options=options, **settings) as engine:
            tell([json.loads(plan.warm_ups[-1].summary) for plan in engine.plan.ranks])
            tell(engine.logits(tokens).tolist())
            try:
                Engine(model, options={**options, "ray.wait_seconds": 1}, **settings)
            except BedplateError as error:
                tell(str(error))
            stream = engine.stream([1], SamplingParams(max_tokens=250, ignore_eos=True))
            next(stream)
            os.kill(pids(engine)[1], signal.SIGKILL)
            started = time.monotonic()
            try:
                list(stream)
            except BedplateError as error:
                tell([str(error), time.monotonic() - started])
        tell(pids(engine))
    """
    model = checkpoint("llama")
    with drive(script, model, {"ray.address": two_nodes, "ray.resource": "NPU"}) as driver:
        (*first, cards), (*second, same_cards) = hear(driver)
        assert first != second
        assert cards == same_cards in ("4,6", "6,4")
        assert mean_kl(oracle_logits(model, TOKEN_IDS[:40]), torch.tensor(hear(driver))) < 1e-8
        assert "2 ranks of 1 CPU and 1 NPU each" in hear(driver)
        message, seconds = hear(driver)
        assert "rank 1" in message
        assert "signal 9" in message
        assert seconds < 10
        assert not any(map(is_running, hear(driver)))
    assert driver.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["closed", "killed"])
def test_a_local_cluster_stays_on_loopback_and_ends_with_its_driver(
    checkpoint, monkeypatch, tmp_path, ending
):
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    script = """
        with Engine(model, executor="ray", pipeline_parallel_size=2) as engine:
            engine.sleep()
            engine.wake()
            tell(engine.logits(tokens).tolist())
            input()
            if not (fork := os.fork()):  # It holds every pipe of ours open.
                time.sleep(100)
                os._exit(0)
        os.kill(fork, signal.SIGKILL)
        tell(sys.modules["ray"].is_initialized())
        input()
    """
    model = checkpoint("llama")
    with drive(script, model, variables={"HOME": str(tmp_path)}) as driver:
        assert mean_kl(oracle_logits(model, TOKEN_IDS[:40]), torch.tensor(hear(driver))) < 1e-8
        family = descendants(driver.pid)
        assert listening_addresses([driver.pid, *filter(is_running, family)]) == {"127.0.0.1"}
        if ending == "closed":
            driver.stdin.write(b"\n")
            driver.stdin.flush()
            assert hear(driver) is False
        else:
            driver.kill()
        wait_until(lambda: not any(map(is_running, family)))
        driver.kill()


def test_an_address_at_which_nothing_listens_is_refused_at_once(llama):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{ours.getsockname()[1]}", "127.0.0.1", "127.0.0.1:port"):
            with pytest.raises(DeviceError, match=f"Cannot join a Ray cluster at '{address}'"):
                Engine(llama, executor="ray", options={"ray.address": address})
