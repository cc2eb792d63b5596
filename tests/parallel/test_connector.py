"""Engines that share prompts through a folder."""

import fcntl
import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from bedplate import Engine, SamplingParams, SettingsError
from bedplate.builtin import kv_folder
from bedplate.plugin import Manifest, hookimpl
from bedplate.plugin.experimental import KvConnector
from models.harness import TOKEN_IDS
from support.checkpoints import make_checkpoint
from support.simulated import assert_as_close_as_rounding_allows

PROMPT = (TOKEN_IDS + TOKEN_IDS[::-1])[:150]
PREFILL = SamplingParams(max_tokens=1)
DECODE = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True, logprobs=0)


@pytest.fixture
def start(llama, tmp_path):
    def start(model=llama, options=None, **settings):
        options = {"folder.path": tmp_path / "kv", **(options or {})}
        return Engine(
            model,
            kv_connector="folder",
            options=options,
            **{"max_num_seqs": 4, "block_size": 16, **settings},
        )

    return start


@pytest.fixture
def decode(start):
    def decode(*arguments, prompt=PROMPT, **settings):
        with start(*arguments, **settings) as engine:
            return engine.generate(prompt, DECODE)[0]

    return decode


def entries(tmp_path):
    """From the prompt's start to its end."""
    return sorted((tmp_path / "kv").glob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"kv_cache_dtype": "fp8", "quantization": "int8"}),
        ("llama", {"kv_cache_dtype": "int8"}),
        ("mistral", {"enable_prefix_caching": False, "max_num_batched_tokens": 23}),
        ("deepseek_v3", {"block_size": 32}),
    ],
    ids=str,
)
def test_one_engine_prefills_and_another_decodes(start, checkpoint, family, settings):
    model, block_size = checkpoint(family, "bfloat16"), settings.get("block_size", 16)
    with (
        start(model, {"folder.role": "producer"}, **settings) as producer,
        start(model, {"folder.role": "consumer"}, **settings) as consumer,
        Engine(model, **{"block_size": 16, **settings}) as alone,
    ):
        for length in (5, 64, 65, 150):
            prompt = PROMPT[-length:]
            producer.generate(prompt, PREFILL)
            [fed], [own] = (engine.generate(prompt, DECODE) for engine in (consumer, alone))
            assert fed.logprobs == own.logprobs
            assert 0 < length - fed.num_cached_tokens <= block_size


def test_a_prefix_survives_a_restart_a_sleep_and_a_copy_of_the_model(
    start, decode, llama, tmp_path
):
    first = decode()
    with start(shutil.copytree(llama, tmp_path / "copy")) as engine:
        engine.sleep(2)
        engine.wake()
        [again] = engine.generate(PROMPT, DECODE)
        [branch] = engine.generate([*PROMPT[:100], 7, 7, 7], DECODE)
    assert (first.num_cached_tokens, again.num_cached_tokens, branch.num_cached_tokens) == (
        0,
        144,
        96,
    )
    assert again.logprobs == first.logprobs


def test_another_model_or_other_settings_get_nothing(start, decode, llama, tmp_path):
    decode()
    with start() as engine:
        other = make_checkpoint(tmp_path / "other", dtype="bfloat16", seed=1)
        for model, settings in [
            (other, {}),
            (llama, {"quantization": "int8"}),
            (llama, {"kv_cache_dtype": "fp8"}),
            (llama, {"dtype": "float32"}),
        ]:
            engine.load(model, **settings)
            assert engine.generate(PROMPT, PREFILL)[0].num_cached_tokens == 0


def test_engines_share_a_prompt_only_under_the_same_salt(start, tmp_path):
    def count_cached(engine, salt):
        params = SamplingParams(max_tokens=1, cache_salt=salt)
        return engine.generate(PROMPT, params)[0].num_cached_tokens

    salts = ["tenant-one", None, "tenant-two"]
    with start() as first, start() as second:
        assert [count_cached(first, salt) for salt in salts * 2] == [0] * 3 + [144] * 3
        assert [count_cached(second, salt) for salt in [*salts, "tenant-3"]] == [144] * 3 + [0]
    assert len(entries(tmp_path)) == 4 * 9
    assert not any(b"tenant" in x.name.encode() + x.read_bytes() for x in entries(tmp_path))


def test_the_keys_of_an_unsalted_prompt_cover_the_version(start, tmp_path):
    with start() as engine:
        engine.generate(PROMPT[:40], PREFILL)
        stated = engine.plan.kv_handshakes[0, 0]
    fields = "version checkpoint dtype quantization cache_bits entry_tokens stage share"
    text, names = json.dumps({name: stated[name] for name in fields.split()}), []
    for tokens in PROMPT[:16], PROMPT[16:32]:
        text += json.dumps(tokens)
        names.append(hashlib.sha256(text.encode()).hexdigest())
    assert stated["version"] == 2
    assert [path.stem for path in entries(tmp_path)] == names


def test_a_connector_that_knows_no_salts_gets_no_salted_prompt(llama):
    calls = []

    class ByTokensAlone(KvConnector):
        def load(self, prefix, num_present, cache):
            calls.append("load")
            return 0

        def save(self, prefix, cache):
            calls.append("save")

    class Supplier:
        manifest = Manifest(contract=1, name="plain")

        @hookimpl
        def bedplate_kv_connector(self):
            return ByTokensAlone()

    with Engine(llama, plugins=[Supplier()], kv_connector="plain") as engine:
        engine.generate(PROMPT, SamplingParams(max_tokens=1, cache_salt="mine"))
        assert calls == []
        engine.generate(PROMPT, PREFILL)
    assert calls == ["load", "save"]


def _flip_a_bit(path, _):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        _flip_a_bit,
        lambda path, _: path.write_bytes(path.read_bytes()[:-1]),
        lambda path, _: path.write_bytes(b""),
        lambda path, other: path.write_bytes(other.read_bytes()),
        lambda path, _: path.write_bytes(path.read_bytes().replace(b"-kv 2", b"-kv 3")),
    ],
    ids=["a bit", "short", "empty", "another's", "a later version"],
)
def test_a_bad_entry_is_computed_and_written_again(decode, tmp_path, warnings, damage):
    first = decode()
    damage(*entries(tmp_path)[3:5])
    second, third = decode(), decode()
    assert (second.num_cached_tokens, third.num_cached_tokens) == (48, 144)
    assert first.logprobs == second.logprobs == third.logprobs
    assert sum("damaged or foreign" in line for line in warnings) == 1


def test_the_folder_stays_within_its_bound_and_keeps_the_starts_of_new_prompts(
    start, decode, tmp_path
):
    decode()
    size = entries(tmp_path)[0].stat().st_size
    (tmp_path / "kv/notes.txt").write_text("mine")
    options = {"folder.max_size": 5 * size}

    def fill(first_token):
        with start(options=options) as engine:
            for token in range(first_token, first_token + 8):
                engine.generate([token, *PROMPT[:70]], PREFILL)

    with ThreadPoolExecutor() as threads:
        list(threads.map(fill, (10, 20)))
    assert 0 < len(entries(tmp_path)) <= 5
    decode(options=options)
    assert len(entries(tmp_path)) == 5
    assert decode(options=options).num_cached_tokens == 5 * 16
    assert (tmp_path / "kv/notes.txt").read_text() == "mine"


def test_a_folder_that_is_locked_or_gone_costs_only_a_warning(
    start, tmp_path, warnings, monkeypatch
):
    monkeypatch.setattr(kv_folder, "_LOCK_WAIT_S", 0.01)
    with start(enable_prefix_caching=False) as engine:
        with (tmp_path / "kv/.bedplate-kv-size").open() as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            [first] = engine.generate(PROMPT, DECODE)
        shutil.rmtree(tmp_path / "kv")
        assert [each.logprobs for each in engine.generate([PROMPT] * 2, DECODE)] == [
            first.logprobs
        ] * 2
    assert [line.split(": ")[1] for line in warnings] == ["TimeoutError", "FileNotFoundError"]


def test_mistakes_are_named_and_state_turns_it_off(start, llama, checkpoint, tmp_path, warnings):
    with pytest.raises(SettingsError, match=r"folder\.path"):
        Engine(llama, kv_connector="folder")
    with pytest.raises(SettingsError, match="Set kv_connector='folder'"):
        Engine(llama, options={"folder.path": tmp_path})
    with pytest.raises(SettingsError, match=r"Cannot keep KV entries in .*config\.json"):
        start(options={"folder.path": llama / "config.json"})
    with pytest.raises(SettingsError, match=r"folder\.path.*name a folder"):
        start(options={"folder.path": ""})
    with start() as engine:
        engine.load(llama, kv_connector=None)
        engine.generate(PROMPT, PREFILL)
    assert not entries(tmp_path)
    with start(checkpoint("qwen3_5_text")) as engine:
        assert engine.plan.config.settings.kv_connector is None
    assert any("kv_connector" in line and "recurrent state" in line for line in warnings)


def test_a_connector_starts_before_the_cache_and_cannot_claim_too_much(llama, warnings):
    events = []

    class Boasting(KvConnector):
        def load(self, prefix, num_present, cache):
            return 1000

        def save(self, prefix, cache):
            events.append(len(prefix.blocks))

        def close(self):
            events.append("close")

    class Supplier:
        manifest = Manifest(contract=1, name="boasting")

        @hookimpl
        def bedplate_kv_connector(self):
            events.append("start")
            return Boasting()

        @hookimpl(wrapper=True)
        def bedplate_allocate_cache(self):
            events.append("allocate")
            return (yield)

    with Engine(llama, plugins=[Supplier()], kv_connector="boasting", block_size=16) as engine:
        assert engine.generate(PROMPT, PREFILL)[0].num_cached_tokens == 0
        engine.load(llama)
    assert events == ["start", "allocate", 9, "start", "allocate", "close", "close"]
    assert "1000 blocks" in warnings[0]


@pytest.mark.slow
def test_a_simulated_gaudi_feeds_a_cpu(start, decode, llama):
    with start(
        device="hpu",
        block_size=None,
        simulate=True,
        enforce_eager=True,
        kv_cache_memory_bytes="1MiB",
    ) as gaudi:
        gaudi.generate(PROMPT, PREFILL)
    fed = decode(device="cpu")
    assert fed.num_cached_tokens == 128  # Gaudi's one whole block
    assert_as_close_as_rounding_allows(llama, [fed])


def test_ranks_use_only_the_blocks_that_all_of_them_have(start, llama, tmp_path):
    with start(tensor_parallel_size=2, pipeline_parallel_size=2) as engine:
        handshakes = engine.plan.kv_handshakes
        assert {key: each["stage"][0] for key, each in handshakes.items()} == {
            (stage, share): stage for stage in (0, 1) for share in (0, 1)
        }
        [first] = engine.generate(PROMPT, DECODE)
        assert len(entries(tmp_path)) == 4 * 9
        entries(tmp_path)[-1].unlink()
        engine.load(llama)
        [again] = engine.generate(PROMPT, DECODE)
    assert (again.num_cached_tokens, again.logprobs) == (128, first.logprobs)
