"""ModelSlim's checkpoints on the simulated chips, and under the stand-in for Xlite."""

import importlib
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from bedplate import Engine, ModelError, SamplingParams, UnsupportedError
from bedplate.plugin import WeightSpec
from bedplate.plugin.experimental import Repository
from bedplate_ascend import w8a8
from bedplate_ascend.simulator import AscendSimulatorOptions, install_stand_in
from bedplate_formats.modelslim import bedplate_checkpoint
from simulation.child import Child
from support.checkpoints import make_checkpoint
from support.marks import slow
from support.modelslim import (
    DESCRIPTION,
    TOKENS,
    WEIGHTS,
    export,
    mixed,
    run_compressor,
    save_as_vllm_ascend,
)
from support.oracle import mean_kl
from support.simulated import inspecting, report_of

child = Child(__file__)
teardown_module = child.close

SMALL = {"max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 2, "warm_up": False}
CHIP = {"device": "npu310p"}
XLITE = {"device": "npu", "runner": "xlite", "options": {"xlite.mode": "full"}}
BIASED, TWO_RANKS = {"norm_biases": True}, {"tensor_parallel_size": 2}
# What inputs in 8 bits may cost. A lost bias, or a quant_bias added twice, costs far more.
ROUNDING = 0.01


def simulate(folder, **settings):
    return Engine(folder, simulate=True, **SMALL | settings)


def only_shared_experts(name):
    return "W8A8_DYNAMIC" if "shared" in name else "FLOAT"


def source_in(tmp_path, family, dtype="float16"):
    return make_checkpoint(tmp_path / "source", family, dtype=dtype, head_dim=64)


@child.runs
@pytest.mark.parametrize(
    ("soc_version", "kind", "wanted"),
    [
        (202, "W8A8", 1.02),
        (223, "W8A8", 1.02),
        (202, "W8A8_DYNAMIC", 1.0206),
        (223, "W8A8_DYNAMIC", 1.0206),
    ],
)
def test_a_worked_example(tmp_path, soc_version, kind, wanted):
    install_stand_in(AscendSimulatorOptions(soc_version=soc_version))
    importlib.import_module("torch_npu").npu.config.allow_internal_format = True
    torch.npu.set_device("npu:0")
    from bedplate_ascend.products import upload_matrix
    from bedplate_npu310p import int8

    tensors = {
        "weight": torch.tensor([[64, -32]], dtype=torch.int8),
        "weight_scale": torch.tensor([[0.01]]),
        "bias": torch.tensor([0.3]),
        "input_scale": torch.tensor([0.05]),
        "input_offset": torch.tensor([10.0]),
        "deq_scale": torch.tensor([973279855]),
        "quant_bias": torch.tensor([280], dtype=torch.int32),
    }
    save_file({f"m.{name}": x for name, x in tensors.items()}, tmp_path / WEIGHTS)
    (tmp_path / DESCRIPTION).write_text(json.dumps({"m.weight": kind}))
    files = [WEIGHTS, DESCRIPTION, "config.json"]
    checkpoint = bedplate_checkpoint(Repository(name="example", folder=tmp_path, files=files))
    published, bias = (tensor.read() for tensor in checkpoint.tensors())
    x = torch.tensor([[1, -0.25]])
    assert (x @ published.values().T + bias).item() == pytest.approx(1.02)

    portable = type(portable := published.to_portable())(scheme="w8a8", tensors=portable.tensors)
    matrix = w8a8.read_matrix(WeightSpec(name="m", role="linear", shape=(1, 2)), portable, 0)
    x, bias = x.half().to("npu"), bias.half().to("npu")
    if (soc_version, kind) == (202, "W8A8_DYNAMIC"):
        y = int8.multiply(x, int8.upload(matrix.values, matrix.scales, None, "npu")) + bias
    else:
        on_chip = upload_matrix(matrix, torch.float16, "npu", is_for_310p=soc_version == 202)
        y = on_chip.multiply(x, bias)
        assert on_chip.rounding is None or on_chip.rounding.apply(x).tolist() == [[30, 5]]
    assert y.item() == torch.tensor(wanted).half().item()


@pytest.mark.parametrize(
    ("family", "dtype", "kind", "how", "settings"),
    [
        ("qwen2", "float16", mixed, BIASED, CHIP),
        ("qwen3_moe", "bfloat16", mixed, {}, CHIP),
        ("qwen3", "bfloat16", mixed, BIASED, XLITE),
        slow("llama", "bfloat16", "W8A8_DYNAMIC", {}, CHIP),
        slow("qwen3_5_moe_text", "float16", only_shared_experts, {}, CHIP),
        slow("qwen2", "float16", "W8A8", {"float_biases": False}, CHIP | TWO_RANKS),
        slow("qwen3_moe", "float16", mixed, BIASED, CHIP | TWO_RANKS),
        slow("qwen3_moe", "float16", lambda x: "FLOAT" if "down" in x else mixed(x), {}, CHIP),
        slow("qwen2", "float16", lambda x: "FLOAT" if "k_proj" in x else "W8A8", {}, CHIP),
        slow("qwen2", "float16", mixed, BIASED, {"device": "npu"}),
        slow("qwen2", "float16", "W8A8", BIASED, XLITE | TWO_RANKS),
        slow("qwen2", "bfloat16", lambda x: "W8A8" if ".0." in x else "FLOAT", {}, XLITE),
        slow("llama", "bfloat16", lambda x: "W8A8" if ".1." in x else "W8A8_DYNAMIC", {}, XLITE),
        slow("qwen3_moe", "bfloat16", mixed, {}, XLITE),
        slow("llama", "bfloat16", mixed, BIASED, {"device": "hpu"}),
    ],
)
def test_it_is_as_close_as_8_bit_inputs_allow(tmp_path, family, dtype, kind, how, settings):
    wanted = export(source_in(tmp_path, family, dtype), tmp_path / "slim", kind, **how)
    with simulate(tmp_path / "slim", **settings) as engine:
        assert mean_kl(wanted, engine.logits(TOKENS)) < ROUNDING
        assert ("W8A8" in engine.plan.facts.get("kernels", "")) == (settings["device"] != "hpu")
        assert "runner" not in settings or engine.stats().counters["xlite_steps"]
        # A decode step, which is a graph.
        [output] = engine.generate([TOKENS[:-1]], SamplingParams(max_tokens=2, logprobs=0))
        scores = engine.logits(output.prompt_token_ids + output.token_ids[:1])[-1].log_softmax(0)
        assert abs(output.logprobs[1].logprob - scores[output.token_ids[1]]) < 0.1


def test_experts_stay_in_8_bits_on_the_310p(tmp_path):
    def inspect(config, runner):
        stacks = (runner.model.weights[f"layers.1.experts_{x}"].data for x in ("gate_up", "down"))
        return [str(stack.values.dtype) for stack in stacks]

    export(source_in(tmp_path, "qwen3_moe"), tmp_path / "slim", "W8A8_DYNAMIC")
    engine = simulate(tmp_path / "slim", plugins=[inspecting(inspect)], **CHIP)
    assert report_of(engine) == ["torch.int8"] * 2


@pytest.mark.parametrize(
    ("kind", "settings", "model_type"),
    [
        (mixed, CHIP, "W8A8"),
        slow("W8A8_DYNAMIC", CHIP, "W8A8_DYNAMIC"),
        slow("W8A8S", CHIP | TWO_RANKS, "W8A8S"),
        slow(mixed, XLITE, None),
    ],
)
def test_sleeping_and_saving_change_no_bit(tmp_path, kind, settings, model_type):
    export(source_in(tmp_path, "llama"), tmp_path / "slim", kind, **BIASED)
    with simulate(tmp_path / "slim", **settings) as engine:
        logits = engine.logits(TOKENS)
        engine.sleep()
        engine.wake()
        assert torch.equal(engine.logits(TOKENS), logits)
        engine.save_sharded_state(tmp_path / "saved")
        engine.load(tmp_path / "saved")
        assert torch.equal(engine.logits(TOKENS), logits)
    if model_type:
        types = json.loads((tmp_path / "saved/parameters_type_map.json").read_text())
        assert types["model_quant_type"] == types["layers.1.qkv.weight"] == model_type
        assert types["layers.1.down.weight"] == ("W8A8_DYNAMIC" if kind is mixed else kind)
        assert types["final_norm.weight"] == "FLOAT"


def test_xlite_refuses_a_bias_that_it_would_drop(tmp_path):
    export(source_in(tmp_path, "qwen2"), tmp_path / "slim", "W8A8_DYNAMIC")
    with pytest.raises(UnsupportedError, match=r"no place for .* layers\.0\.qkv_bias"):
        simulate(tmp_path / "slim", **XLITE)


@pytest.mark.parametrize(("saver", "ranks"), [("theirs", 1), slow("theirs", 2), slow("ours", 2)])
def test_a_compressed_checkpoint_runs_on_the_310p(tmp_path, saver, ranks):
    slim, shares, settings = tmp_path / "slim", tmp_path / "shares", {"tensor_parallel_size": ranks}
    export(source_in(tmp_path, "qwen2"), slim, "W8A8S", **BIASED)
    with simulate(slim, **CHIP, **settings) as engine:
        logits = engine.logits(TOKENS)
        if saver == "ours":
            engine.save_sharded_state(shares)
            Path(shares, "bedplate_manifest.json").unlink()
        else:
            save_as_vllm_ascend(slim, shares, ranks)
        engine.load(run_compressor(shares, slim / DESCRIPTION))
        assert torch.equal(engine.logits(TOKENS), logits)
        engine.sleep()
        engine.wake()
        assert torch.equal(engine.logits(TOKENS), logits)
    with pytest.raises(ModelError, match=f"already cut for tensor_parallel_size={ranks}"):
        simulate(shares, **CHIP, tensor_parallel_size=3 - ranks)
    with pytest.raises(UnsupportedError, match="device 'npu' cannot decode"):
        simulate(shares, device="npu", **settings)
