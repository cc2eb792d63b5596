"""Ranks on `cpu`. One engine of two stages, each on two tensor ranks, serves most of these."""

import json
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from bedplate import BedplateError, Engine, ModelError, RequestError, SamplingParams
from models.harness import TOKEN_IDS
from parallel.helpers import PROMPTS, SCORED, SMALL, answers, pids_of, saboteur
from support.checkpoints import FAMILIES, RICHER_FAMILIES, make_checkpoint
from support.marks import slow
from support.oracle import mean_kl, oracle_logits, prose_tokens
from support.sockets import listening_addresses

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VERSION_1 = Path(__file__).with_name("version-1")


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    return tmp_path_factory.mktemp("orders")


@pytest.fixture(scope="module")
def ranks(checkpoint, orders):
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with Engine(checkpoint("llama"), plugins=[saboteur(orders)], **sizes, **SMALL) as engine:
        yield engine


@pytest.fixture
def engine(ranks, checkpoint):
    ranks.load(checkpoint("llama"))
    return ranks


@pytest.mark.parametrize(
    "sizes", [{"tensor_parallel_size": 3}, {"pipeline_parallel_size": 2}], ids=str
)
@pytest.mark.slow
def test_a_real_model(sizes):
    tokens = prose_tokens(MODEL, 128)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with Engine(MODEL, max_model_len=256, **sizes) as engine:
        logits = engine.logits(tokens)
        [answer] = engine.chat(question, SamplingParams(max_tokens=12, temperature=0))
        engine.load(MODEL, enable_prefix_caching=False, max_num_batched_tokens=37)
        assert torch.equal(engine.logits(tokens), logits)
    divergence = mean_kl(oracle_logits(MODEL, tokens), logits)
    print(f"\n{sizes}: mean KL {divergence:.1e}")
    assert divergence < 0.0002
    assert answer.text == "The capital of France is Paris."


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in (*FAMILIES, *RICHER_FAMILIES)),
        ("llama", {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"vocab_size": 301, "tie_word_embeddings": True}),
        ("granitemoehybrid", {"mamba_n_groups": 1, "mamba_proj_bias": True}),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 2 + ["full_attention"]}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_each_family_matches_transformers(ranks, tmp_path, family, changes):
    folder = make_checkpoint(tmp_path, family, **changes)
    ranks.load(folder)
    assert mean_kl(oracle_logits(folder, TOKEN_IDS), ranks.logits(TOKEN_IDS)) < 1e-8
    with Engine(folder, **SMALL) as alone:
        expected = [output.token_ids for output in alone.generate(PROMPTS, SCORED)]
    assert [output.token_ids for output in ranks.generate(PROMPTS, SCORED)] == expected


def test_an_encoder_embeds_as_on_one_rank(ranks, checkpoint):
    ranks.load(checkpoint("bert"), max_num_batched_tokens=128)
    with Engine(checkpoint("bert")) as alone:
        torch.testing.assert_close(ranks.embed(PROMPTS), alone.embed(PROMPTS), atol=2e-5, rtol=0)


def test_eager_and_speculative_steps_change_no_bit(engine, checkpoint):
    before = answers(engine)
    engine.load(checkpoint("llama"), enforce_eager=True, speculative="ngram")
    assert answers(engine) == before


def test_tensor_ranks_meet_in_shared_memory_and_leave_no_file(engine):
    for plan in engine.plan.ranks:
        assert "one native call, with collectives in shared memory" in plan.facts["graph"]
    for pid in pids_of(engine):
        maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
        [line] = [line for line in maps if "/dev/shm/bedplate-" in line]
        assert line.endswith("(deleted)")


def test_the_least_budget_wins_and_preemption_changes_no_bit(engine, orders, checkpoint):
    before = answers(engine)
    (orders / "3-is-poor").touch()
    engine.load(checkpoint("llama"))
    (orders / "3-is-poor").unlink()
    assert [plan.num_blocks for plan in engine.plan.ranks] == [9] * 4
    assert "another rank" in engine.plan.limits[-1].reason
    longer = SamplingParams(max_tokens=50, temperature=0, ignore_eos=True, logprobs=0)
    assert [output.logprobs[:8] for output in engine.generate(PROMPTS, longer)] == before
    assert engine.stats().preemptions
    assert engine.stats().used_blocks == 0


def test_each_rank_has_its_placement_and_listens_on_loopback_alone(engine):
    places = [plan.config.placement for plan in engine.plan.ranks]
    assert [(x.pipeline_rank, x.tensor_rank) for x in places] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert len(engine.memory().ranks) == 4
    assert listening_addresses(pids_of(engine)) == {"127.0.0.1"}


def test_all_sleep_or_none(engine, orders):
    before = answers(engine)
    (orders / "2.sleep.raise").touch()
    with pytest.raises(BedplateError, match=r"sabotaged sleep.*rank 2"):
        engine.sleep()
    assert answers(engine) == before
    for level, place in [(1, "allocate"), (2, "dummy")]:
        engine.sleep(level)
        (orders / f"1.{place}.raise").touch()
        with pytest.raises(BedplateError, match=f"sabotaged {place}.*rank 1"):
            engine.wake()
        assert engine.asleep
        engine.wake()
        assert answers(engine) == before


@pytest.mark.parametrize("order", ["0.environment", slow("3.wrap"), slow("2.allocate"), "1.dummy"])
def test_a_swap_that_fails_on_one_rank_is_rolled_back_on_all(engine, orders, tmp_path, order):
    """In the last, the rank's partner is left waiting in a collective."""
    before, (rank, place) = answers(engine), order.split(".")
    (orders / f"{order}.raise").touch()
    with pytest.raises(BedplateError, match=f"sabotaged {place}.*rank {rank}"):
        engine.load(make_checkpoint(tmp_path, "qwen3"))
    assert answers(engine) == before


def test_a_cancelled_swap_is_rolled_back(engine, checkpoint):
    def cancel(task, done, total):
        if task == "Swapping":
            raise KeyError("enough")

    before = answers(engine)
    with pytest.raises(KeyError, match="enough"):
        engine.load(checkpoint("qwen2"), progress=cancel)
    assert answers(engine) == before


@pytest.mark.parametrize("quantization", [None, slow("int4")])
def test_each_rank_saves_its_own_parts(ranks, checkpoint, tmp_path, quantization):
    ranks.load(checkpoint("granitemoehybrid"), quantization=quantization)
    before = answers(ranks)
    with pytest.raises(RequestError, match=r"needs \{rank\}"):
        ranks.save_sharded_state(tmp_path / "saved", "part-{part}.safetensors")
    with pytest.raises(RequestError, match=r"needs \{part\}"):
        ranks.save_sharded_state(tmp_path / "saved", "rank-{rank}.safetensors", 1000)
    assert not list(tmp_path.iterdir())
    ranks.save_sharded_state(tmp_path / "saved")
    manifest = json.loads((tmp_path / "saved/bedplate_manifest.json").read_text())
    assert [part["rank"] for part in manifest["parts"].values()] == [0, 1, 2, 3]
    assert "layers.2.down" in manifest["schemes"]
    ranks.load(tmp_path / "saved")
    assert answers(ranks) == before
    with pytest.raises(ModelError, match="saved with tensor_parallel_size=2"):
        Engine(tmp_path / "saved")


@pytest.mark.slow
def test_tensor_ranks_calibrate_and_can_be_cancelled_in_a_collective(checkpoint, tmp_path):
    def cancel(task, done, total):
        if (task, done) == ("Calibrating", 1):
            raise KeyError("enough")

    folder, settings = checkpoint("llama"), {"quantization": "int4", "tensor_parallel_size": 2}
    expected = oracle_logits(folder, TOKEN_IDS)
    with Engine(folder, distributed_timeout_seconds=60, **settings, **SMALL) as engine:
        plain = engine.logits(TOKEN_IDS)
        with pytest.raises(KeyError, match="enough"):
            engine.save_sharded_state(tmp_path / "saved", calibration=TOKEN_IDS, progress=cancel)
        assert torch.equal(engine.logits(TOKEN_IDS), plain)
        engine.save_sharded_state(tmp_path / "saved", calibration=TOKEN_IDS)
        engine.load(tmp_path / "saved")
        assert mean_kl(expected, engine.logits(TOKEN_IDS)) < mean_kl(expected, plain) / 2


@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid", "deepseek_v3"])
def test_version_1_still_opens(ranks, family):
    from_transformers = load_file(VERSION_1 / "logits.safetensors")
    ranks.load(VERSION_1 / family, dtype="float32")
    logits = ranks.logits(from_transformers["token_ids"].tolist())
    assert mean_kl(from_transformers[family], logits) < 1e-8


def test_a_trace_has_every_rank_and_shows_steps_in_flight_together(engine, tmp_path):
    engine.start_profile(tmp_path)
    answers(engine)
    events = json.loads(engine.stop_profile().read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    busy = {names[e["pid"]].partition(":")[0] for e in events if e["ph"] == "X"}
    assert busy == {"Bedplate engine", *(f"rank {rank}" for rank in range(4))}
    steps = [e for e in events if e["name"] == "step" and e["cat"] == "engine"]
    overlaps = [later["ts"] < e["ts"] + e["dur"] for e, later in pairwise(steps)]
    assert sum(overlaps) > len(overlaps) / 2
