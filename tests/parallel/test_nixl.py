"""Engines that share prompts through the real NIXL library, on loopback."""

import errno
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from bedplate import Engine, SamplingParams, SettingsError
from bedplate.plugin.experimental import entries
from models.harness import TOKEN_IDS
from parallel.helpers import descendants, is_running, wait_until
from support.checkpoints import make_checkpoint

PROMPT = (TOKEN_IDS + TOKEN_IDS[::-1])[:150]
OTHER = [7, *PROMPT[1:]]
PREFILL = SamplingParams(max_tokens=1)
DECODE = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True, logprobs=0)
SETTINGS = {"max_num_seqs": 4, "block_size": 16}


def real(test):
    reason = "it needs `pip install nixl`"
    return pytest.mark.slow(pytest.mark.skipif(not find_spec("nixl"), reason=reason)(test))


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    """These variables could send UCX beyond loopback, or turn telemetry on."""
    for name in [name for name in os.environ if name.startswith(("UCX_", "NIXL_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def start(llama):
    def start(model=llama, *, settings=None, **options):
        options = {f"nixl.{name}": value for name, value in options.items()}
        return Engine(model, kv_connector="nixl", options=options, **SETTINGS | (settings or {}))

    return start


@pytest.fixture(scope="module")
def expected(llama):
    with Engine(llama, **SETTINGS) as engine:
        return engine.generate(PROMPT, DECODE)[0].logprobs


@pytest.fixture
def before_read(monkeypatch):
    """Move two blocks at a time, and call `before_read[n]` just before NIXL's read number `n`."""
    from bedplate_nixl.agent import Agent

    plain_init, plain_read = entries.KvEntries.__init__, Agent.read
    actions, reads = {}, []

    def init(self, *arguments, **keywords):
        plain_init(self, *arguments, **keywords)
        self.batch_blocks = 2

    def read(*arguments):
        reads.append(None)
        actions.pop(len(reads), lambda: None)()
        plain_read(*arguments)

    monkeypatch.setattr(entries.KvEntries, "__init__", init)
    monkeypatch.setattr(Agent, "read", read)
    yield actions
    assert not actions


def address_of(engine):
    return engine.plan.kv_handshakes[0, 0]["address"]


def free_ports(count):
    """Return the first of some free ports in a row."""
    while True:
        with suppress(OSError, OverflowError), ExitStack() as held:
            first = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in range(first + 1, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


def send_signal(pid, number):
    """Return once the signal has had its effect on every thread."""

    def has_acted():
        with suppress(FileNotFoundError, ProcessLookupError):
            stats = Path(f"/proc/{pid}/task").glob("*/stat")
            return all(each.read_text().rpartition(") ")[2][0] in "TZ" for each in stats)

    os.kill(pid, number)
    wait_until(lambda: not Path(f"/proc/{pid}").exists() or has_acted())


@contextmanager
def continued(*pids):
    try:
        yield
    finally:
        for pid in filter(is_running, pids):
            os.kill(pid, signal.SIGCONT)


@real
@pytest.mark.parametrize(
    ("family", "settings", "transport"),
    [
        ("llama", {}, "auto"),
        ("llama", {"kv_cache_dtype": "int8", "enable_prefix_caching": False}, "tcp"),
        ("llama", {"kv_cache_dtype": "fp8", "max_num_batched_tokens": 23}, "auto"),
        ("deepseek_v3", {"block_size": 32}, "auto"),
    ],
    ids=str,
)
def test_one_engine_prefills_and_another_decodes(start, checkpoint, family, settings, transport):
    model, shared = checkpoint(family, "bfloat16"), {"settings": settings, "transport": transport}
    with (
        start(model, port=0, **shared) as producer,
        start(model, peers=address_of(producer), **shared) as consumer,
        Engine(model, **SETTINGS | settings) as alone,
    ):
        assert address_of(producer).startswith("127.0.0.1:")
        for length in (5, 64, 65, 150):
            prompt = PROMPT[-length:]
            producer.generate(prompt, PREFILL)
            [fed], [own] = (engine.generate(prompt, DECODE) for engine in (consumer, alone))
            assert fed.logprobs == own.logprobs
            assert 0 < length - fed.num_cached_tokens <= settings.get("block_size", 16)


@real
def test_each_rank_reads_from_the_same_pipeline_and_tensor_rank(start):
    sizes, port = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, free_ports(4)
    with (
        start(port=port, settings=sizes) as producer,
        start(peers=f"127.0.0.1:{port}", settings=sizes) as consumer,
    ):
        assert {key: each["address"] for key, each in producer.plan.kv_handshakes.items()} == {
            (stage, share): f"127.0.0.1:{port + 2 * stage + share}"
            for stage in (0, 1)
            for share in (0, 1)
        }
        own, fed = (engine.generate([PROMPT, OTHER], DECODE) for engine in (producer, consumer))
    assert [each.num_cached_tokens for each in fed] == [144, 144]
    assert [each.logprobs for each in fed] == [each.logprobs for each in own]


@real
def test_a_consumer_finds_every_replica_behind_an_absent_peer(start, expected, warnings):
    port = free_ports(3)
    with (
        socket.socket() as absent,
        start(port=port, settings={"data_parallel_size": 2}) as producer,
    ):
        absent.bind(("127.0.0.1", port + 2))
        with start(peers=f"127.0.0.1:{port + 2},127.0.0.1:{port}") as consumer:
            producer.generate([PROMPT, OTHER], PREFILL)
            fed = consumer.generate([PROMPT, OTHER], DECODE)
    assert [each.num_cached_tokens for each in fed] == [144, 144]
    assert fed[0].logprobs == expected
    assert sum("ConnectionRefusedError" in line for line in warnings) == 1


@real
def test_other_salts_models_and_settings_get_nothing(start, llama, tmp_path, warnings):
    def count_cached(engine, salt):
        params = SamplingParams(max_tokens=1, cache_salt=salt)
        return engine.generate(PROMPT, params)[0].num_cached_tokens

    other = make_checkpoint(tmp_path / "other", dtype="bfloat16", seed=1)
    with start(port=0) as producer, start(peers=address_of(producer)) as consumer:
        count_cached(producer, "mine")
        assert [count_cached(consumer, salt) for salt in (None, "yours", "mine")] == [0, 0, 144]
        for model, settings in (other, {}), (llama, {"kv_cache_dtype": "fp8"}):
            consumer.load(model, **settings)
            assert count_cached(consumer, "mine") == 0
    assert ["its checkpoint is" in warnings[0], "its cache_bits is" in warnings[1]] == [True] * 2


@real
@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_peer_that_fails_midway_costs_a_recompute(
    start, before_read, expected, warnings, number, transport
):
    with start(port=0, transport=transport, settings={"executor": "mp"}) as producer:
        producer.generate(PROMPT, PREFILL)
        exporter = producer.plan.kv_handshakes[0, 0]["exporter"]
        pids = exporter, parent_of(exporter)
        assert set(pids) <= set(descendants(os.getpid()))
        before_read[3] = lambda: [send_signal(pid, number) for pid in pids]
        options = {"peers": address_of(producer), "timeout_seconds": 2, "transport": transport}
        with continued(*pids), start(**options) as consumer:
            [fed] = consumer.generate(PROMPT, DECODE)
            assert (fed.num_cached_tokens, fed.logprobs) == (64, expected)
            assert consumer.stats().used_blocks == 0
        assert any("Prompts are computed here" in line for line in warnings)
        if number == signal.SIGSTOP:  # The read that was given up has not harmed the producer.
            with start(**options | {"timeout_seconds": 30}) as consumer:
                [fed] = consumer.generate(PROMPT, DECODE)
            assert (fed.num_cached_tokens, fed.logprobs) == (144, expected)


@real
def test_a_peer_that_is_slow_to_fail_does_not_hold_up_every_prompt(start, monkeypatch):
    attempts = []

    def unreachable(address, timeout_s):
        attempts.append(address)
        time.sleep(0.6 * timeout_s)  # Linux takes 3 s to give up on a machine of its own network.
        raise OSError(errno.EHOSTUNREACH, "No route to host")

    monkeypatch.setattr(socket, "create_connection", unreachable)
    with start(peers=f"127.0.0.1:{free_ports(1)}", timeout_seconds=1) as consumer:
        consumer.generate([PROMPT, OTHER], PREFILL)
    assert len(attempts) == 1


@real
def test_the_exporter_has_none_of_the_engines_secrets(start, monkeypatch):
    monkeypatch.setenv("BEDPLATE_API_KEY", "hush")
    monkeypatch.setenv("UCX_LOG_LEVEL", "error")
    with start(port=0) as producer:
        exporter = producer.plan.kv_handshakes[0, 0]["exporter"]
        variables = Path(f"/proc/{exporter}/environ").read_bytes().split(b"\0")
    found = [each in variables for each in (b"BEDPLATE_API_KEY=hush", b"UCX_LOG_LEVEL=error")]
    assert found == [False, True]


def test_a_producer_without_descriptors_does_not_spin(monkeypatch):
    from bedplate_nixl.options import Address
    from bedplate_nixl.server import Server

    attempts = []

    def accept(_):
        attempts.append(None)
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(socket.socket, "accept", accept)
    with (
        closing(Server(Address("127.0.0.1", 0), None, None)) as server,
        socket.create_connection(("127.0.0.1", server.port), 60),
    ):
        wait_until(lambda: attempts)
        time.sleep(0.1)
    assert len(attempts) < 50


@real
def test_a_dead_exporter_is_replaced(start, before_read, expected):
    with start(port=0) as producer, start(peers=address_of(producer), timeout_seconds=60) as other:
        producer.generate(PROMPT, PREFILL)
        exporter = producer.plan.kv_handshakes[0, 0]["exporter"]
        before_read[2] = lambda: send_signal(exporter, signal.SIGKILL)
        [fed] = other.generate(PROMPT, DECODE)
    assert (fed.num_cached_tokens, fed.logprobs) == (144, expected)


@real
def test_other_requests_go_on_during_a_slow_read(start, before_read, expected):
    reached, gate = threading.Event(), threading.Event()
    before_read[2] = lambda: (reached.set(), gate.wait(60))
    with (
        ThreadPoolExecutor() as threads,
        start(port=0) as producer,
        start(peers=address_of(producer)) as consumer,
    ):
        producer.generate(PROMPT, PREFILL)
        held = threads.submit(consumer.generate, PROMPT, DECODE)
        assert reached.wait(60)
        consumer.generate(PROMPT[:5], DECODE)
        assert consumer.stats().generated_tokens == DECODE.max_tokens
        gate.set()
        [fed] = held.result()
    assert (fed.num_cached_tokens, fed.logprobs) == (144, expected)


@real
def test_a_full_buffer_keeps_a_prompts_start_and_evicted_blocks_are_not_used(
    start, before_read, llama
):
    from bedplate_nixl.layout import Layout

    settings = {"kv_cache_dtype": "bfloat16", "enable_prefix_caching": False}
    with Engine(llama, **SETTINGS | settings) as alone:
        [own] = alone.generate(PROMPT, DECODE)
        shapes = entries.KvEntries(alone.plan.config, "", version=0, entry_tokens=16).shapes
    with (
        start(port=0, buffer_size=6 * Layout(shapes).page_bytes, settings=settings) as producer,
        start(peers=address_of(producer), settings=settings) as consumer,
    ):
        producer.generate(PROMPT, PREFILL)
        [whole] = consumer.generate(PROMPT, DECODE)
        # After the lookup of its third and fourth blocks, their pages go to another prompt.
        before_read[5] = lambda: producer.generate(OTHER, PREFILL)
        [cut] = consumer.generate(PROMPT, DECODE)
    assert (whole.num_cached_tokens, cut.num_cached_tokens) == (96, 32)
    assert whole.logprobs == cut.logprobs == own.logprobs


@real
def test_sleeps_loads_aborts_and_closing_leave_nothing_behind(start, llama, before_read, expected):
    def holdings():
        threads = {each for each in threading.enumerate() if "nixl" in each.name}
        mapped = Path("/proc/self/maps").read_text().count("bedplate-nixl")
        return threads, mapped, len([*Path("/proc/self/fd").iterdir()]), descendants(os.getpid())

    port = free_ports(1)
    with start(peers=f"127.0.0.1:{port}"):  # UCX keeps a few descriptors once it is loaded.
        pass
    before, reached, gate = holdings(), threading.Event(), threading.Event()
    before_read[2] = lambda: (reached.set(), gate.wait(60))
    with start(port=port) as producer, start(peers=f"127.0.0.1:{port}") as consumer:
        producer.generate(PROMPT, PREFILL)
        with consumer.stream(PROMPT, DECODE):
            assert reached.wait(60)
        consumer.sleep()
        gate.set()
        consumer.wake()
        assert consumer.stats().used_blocks == 0
        producer.load(llama)
        producer.generate(PROMPT, PREFILL)
        producer.sleep()
        [fed] = consumer.generate(PROMPT, DECODE)
    assert (fed.num_cached_tokens, fed.logprobs) == (144, expected)
    assert holdings() == before


@real
def test_bad_messages_cost_only_their_connection(start, expected):
    with start(port=0) as producer, start(peers=address_of(producer)) as consumer:
        host, _, port = address_of(producer).partition(":")
        for message in b"hello\n", b'{"keys": 3}\n', b" " * (2 << 20):
            with socket.create_connection((host, int(port)), 60) as link, suppress(ConnectionError):
                link.sendall(message)
                with link.makefile("rb") as answers:
                    assert len(answers.readlines()) == 1  # the handshake
        producer.generate(PROMPT, PREFILL)
        [fed] = consumer.generate(PROMPT, DECODE)
        with pytest.raises(SettingsError, match=rf"Cannot listen on {host}:{port}.*nixl\.port"):
            start(port=int(port))
        with pytest.raises(SettingsError, match=r"nixl\.buffer_size is 100 bytes"):
            start(port=0, buffer_size=100)
    assert (fed.num_cached_tokens, fed.logprobs) == (144, expected)


def test_mistakes_are_named(start, monkeypatch):
    with pytest.raises(SettingsError, match=r"nixl\.port.*nixl\.peers"):
        start()
    with pytest.raises(SettingsError, match=r"nixl\.peers.*host:port"):
        start(peers="localhost")
    with pytest.raises(SettingsError, match="2 ranks listen on as many ports"):
        start(port=0, settings={"data_parallel_size": 2})
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(SettingsError, match="pip install nixl"):
        start(port=0)
