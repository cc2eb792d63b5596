"""The same life on each simulated device. The conformance kit compares their logits."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from bedplate import DeviceError, Engine, UnsupportedError
from lifecycle.helpers import PROMPT, answer
from support.marks import slow
from support.oracle import mean_kl, oracle_logits
from support.simulated import card_witness

TINY = {"simulate": True, "max_model_len": 128, "max_num_seqs": 1, "kv_cache_memory_bytes": "1MiB"}


@pytest.mark.parametrize(
    "settings",
    [
        {"device": "npu310p", "quantization": "int8", "options": {"npu310p.masks": "tiled"}},
        slow({"device": "npu", "runner": "xlite"}),
        slow({"device": "cuda"}),
    ],
    ids=lambda settings: settings["device"],
)
def test_asleep_or_unloaded_the_device_holds_nothing(first, edited, settings):
    with Engine(first, **TINY, **settings) as engine:
        before, awake_bytes = answer(engine, 20), engine.memory().used_bytes
        assert awake_bytes > 1 << 20
        for level in 1, 2:
            engine.sleep(level)
            assert engine.memory().used_bytes == 0
            engine.wake()
            assert answer(engine, 20) == before
        engine.load(edited)
        assert answer(engine, 20) != before
        assert engine.memory().used_bytes == awake_bytes
        engine.unload()
        assert engine.memory().used_bytes == 0


def test_gaudi_compiles_each_model_once(first, edited):
    with Engine(first, device="hpu", plugins=[card_witness()], **TINY) as engine:
        before, plan = answer(engine, 20), engine.plan
        after_first = engine.stats().counters["card"]
        engine.load(edited)
        assert answer(engine, 20) != before
        after_both = engine.stats().counters["card"]
        assert after_both == 2 * after_first > 0

        engine.load(first)
        assert (engine.plan.budget, engine.plan.num_blocks) == (plan.budget, plan.num_blocks)
        for level in 1, 2:
            assert answer(engine, 20) == before
            engine.sleep(level)
            assert engine.memory().used_bytes == 0
            engine.wake()
        assert (answer(engine, 20), engine.stats().counters["card"]) == (before, after_both)


@pytest.mark.slow
def test_lazy_gaudi_with_graphs_refuses_to_sleep_but_swaps_and_rolls_back(first, edited):
    with Engine(first, device="hpu", options={"hpu.mode": "lazy"}, **TINY) as engine:
        before = answer(engine, 20)
        with pytest.raises(UnsupportedError, match="cannot sleep in lazy mode"):
            engine.sleep()
        assert answer(engine, 20) == before
        with pytest.raises(DeviceError, match="kv_cache_memory_bytes asks for"):
            engine.load(edited, kv_cache_memory_bytes="999GiB")
        assert answer(engine, 20) == before
        engine.load(first, enforce_eager=True)
        engine.sleep()
        assert engine.memory().used_bytes == 0


@pytest.mark.parametrize(("quantization", "kind"), [slow(None, "FLOAT"), ("int8", "W8A8_DYNAMIC")])
def test_the_310p_adds_its_type_map(first, tmp_path, quantization, kind):
    with Engine(first, device="npu310p", quantization=quantization, **TINY) as engine:
        engine.save_sharded_state(tmp_path)
    types = json.loads((tmp_path / "parameters_type_map.json").read_text())
    assert (types.pop("model_quant_type"), types.pop("version")) == (kind, "1.0.0")
    assert types.keys() == load_file(tmp_path / "model-rank-0-part-0.safetensors").keys()
    assert (types["layers.0.qkv.weight"], types["head.weight"]) == (kind, "FLOAT")
    assert types.get("layers.0.qkv.scales") == ("FLOAT" if quantization else None)


def test_the_310p_gives_what_it_gave_for_weights_saved_without_a_rotation():
    fixtures = Path(__file__).parent / "version-1"
    token_ids = load_file(fixtures / "logits.safetensors")["token_ids"].tolist()
    expected = load_file(fixtures / "more-logits.safetensors")["npu310p-int8"]
    with Engine(fixtures / "npu310p-int8", device="npu310p", **TINY) as engine:
        logits = engine.logits(token_ids)
        engine.sleep()
        engine.wake()
        assert torch.equal(engine.logits(token_ids), logits)
    assert mean_kl(expected, logits) < 1e-4


def test_the_cpu_loads_the_8_bit_weights_that_the_310p_saved(first, tmp_path):
    with Engine(first, device="npu310p", quantization="int8", **TINY) as engine:
        engine.save_sharded_state(tmp_path)
    (part,) = tmp_path.glob("*.safetensors")
    values = load_file(part)["layers.0.down.weight"].float()
    assert values.view(-1, 4, 2, 2).square().sum(dim=(1, 3)).sqrt().max() < 181.5
    with Engine(tmp_path, device="cpu") as engine:
        assert mean_kl(oracle_logits(first, PROMPT[:60]), engine.logits(PROMPT[:60])) < 0.005
