import importlib
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from bedplate_ascend.simulator import AscendSimulatorOptions
from bedplate_ascend.simulator import install_stand_in as install_torch_npu
from bedplate_xlite.simulator import XliteSimulatorOptions, install_stand_in
from simulation.child import Child

child = Child(__file__)
teardown_module = child.close

MIB = 1 << 20
PROMPTS = (list(range(5, 45)), [250, 9, 131, 77])
TABLES = ([4, 0, 3], [2])
THETA = 500.0
# Float16 has three digits, and the hidden states are of order one.
TOLERANCE = 0.03


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each family's checkpoint, and transformers' final hidden states for the prompts."""
    # Only here, so that the child starts without transformers.
    import transformers

    from support.checkpoints import make_checkpoint

    made = {}
    rope = {"rope_type": "default", "rope_theta": THETA}
    for family in ("llama", "qwen2", "qwen3"):
        folder = make_checkpoint(
            tmp_path_factory.mktemp(family),
            family,
            dtype="float16",
            tokenizer=False,
            head_dim=64,
            rms_norm_eps=1e-3,
            rope_parameters=rope,
        )
        model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
        hidden = [model(torch.tensor([ids])).last_hidden_state[0].tolist() for ids in PROMPTS]
        made[family] = str(folder / "model.safetensors"), hidden
    return made


def sdk(soc_version=223, memory="64MiB", **options):
    install_torch_npu(AscendSimulatorOptions(soc_version=soc_version, memory=memory))
    install_stand_in(XliteSimulatorOptions(**options))
    importlib.import_module("torch_npu")
    return importlib.import_module("xlite._C")


def weights_in(path):
    saved = load_file(path)

    def per_layer(*parts):
        names = [[f"model.layers.{index}.{part}" for part in parts] for index in range(2)]
        return [
            torch.cat([saved[n] for n in layer]).to("npu") for layer in names if layer[0] in saved
        ]

    embed = saved["model.embed_tokens.weight"].to("npu")
    return {
        "embed": embed,
        "head": embed,
        "norm": saved["model.norm.weight"].to("npu"),
        "attn_norm": per_layer("input_layernorm.weight"),
        "mha_qkv": per_layer(*(f"self_attn.{part}_proj.weight" for part in "qkv")),
        "mha_qkv_bias": per_layer(*(f"self_attn.{part}_proj.bias" for part in "qkv")),
        "mha_q_norm": per_layer("self_attn.q_norm.weight"),
        "mha_k_norm": per_layer("self_attn.k_norm.weight"),
        "attn_out": per_layer("self_attn.o_proj.weight"),
        "mlp_norm": per_layer("post_attention_layernorm.weight"),
        "mlp_up_gate": per_layer("mlp.gate_proj.weight", "mlp.up_proj.weight"),
        "mlp_down": per_layer("mlp.down_proj.weight"),
    }


def filled(target, values):
    for name, value in values.items():
        setattr(target, name, value)
    return target


class Decoder:
    def __init__(self, xlite, weights, **settings):
        self.xlite = xlite
        config = {
            "vocab_size": 300,
            "hidden_size": 64,
            "intermediate_size": 96,
            "n_layers": 2,
            "n_dense_layers": 2,
            "n_heads": 4,
            "n_kv_heads": 2,
            "head_dim": 64,
            "rope_head_dim": 64,
            "softmax_scale": 64**-0.5,
            "norm_eps": 1e-3,
            "attn_type": xlite.AttnMHA,
            "qkv_bias": bool(weights["mha_qkv_bias"]),
            "qk_norm": bool(weights["mha_q_norm"]),
            **dict.fromkeys(("def_tp_size", "def_dp_size", "moe_tp_size", "moe_ep_size"), 1),
            "max_seq_len": 48,
            "max_batch_size": 2,
            "max_m": 44,
            "block_size": 16,
        }
        self.model = filled(xlite.Model(), weights)
        self.model.init(filled(xlite.ModelConfig(), config | settings))
        self.runtime = xlite.Runtime(0)
        importlib.import_module("acl").rt.set_device(0)
        assert self.runtime.init_tensor_pool(self.model.get_tensor_pool_size()) == 0
        self.caches = [[empty(5, 16, 2, 64) for _ in "kv"] for _ in range(2)]

    def arguments(self, *spans, **changes):
        """Each span is the range of its prompt that the step holds."""
        positions = [at for span in spans for at in span]
        ids = [prompt[at] for prompt, span in zip(PROMPTS, spans, strict=False) for at in span]
        meta = {
            "lens": [len(span) for span in spans],
            "cached_lens": [span.start for span in spans],
            "block_tables_cpu": TABLES[: len(spans)],
            "positions": torch.tensor(positions).to("npu"),
        }
        angles = torch.arange(48)[:, None] * THETA ** -(torch.arange(32) / 32)
        return {
            "rt": self.runtime,
            "input": torch.tensor(ids, dtype=torch.int32).to("npu"),
            "attn_meta": filled(self.xlite.AttnMeta(), meta | changes),
            "kv_cache": self.caches,
            "freqs_cis": torch.cat([angles.cos(), angles.sin()], 1).half().to("npu"),
            "output": empty(44, 64),
        }

    def run(self, *spans, **changes):
        arguments = self.arguments(*spans) | changes
        self.model.forward(**arguments, curr_stream=torch.npu.current_stream().npu_stream)
        return arguments["output"][: len(arguments["input"])].cpu().float()


def empty(*shape):
    return torch.empty(shape, dtype=torch.float16, device="npu")


def error(hidden, expected):
    return (hidden - torch.tensor(expected)).abs().max().item()


def test_the_add_on_loads_without_torch_and_serves_xlite_before_the_device_starts():
    code = """
import sys, types
from bedplate_xlite import simulator
assert "torch" not in sys.modules
config = types.SimpleNamespace(options=lambda kind: kind(version="rc4"))
next(simulator.bedplate_init_device(config))
import xlite
assert xlite.__version__ == "0.2.0rc4" and not hasattr(xlite, "_C")
from xlite._C import Model
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@child.runs
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_chunks_and_decodes_agree_with_transformers(models, family):
    path, (long, short) = models[family]
    decoder = Decoder(sdk(), weights_in(path))
    assert error(decoder.run(range(20), range(1)), long[:20] + short[:1]) < TOLERANCE
    assert error(decoder.run(range(20, 39), range(1, 3)), long[20:39] + short[1:3]) < TOLERANCE
    assert error(decoder.run(range(39, 40), range(3, 4)), long[39:] + short[3:]) < TOLERANCE
    written_rows = decoder.caches[1][0].cpu().isfinite().flatten(2).all(2).sum(1)
    assert written_rows.tolist() == [16, 0, 4, 8, 16]


@child.runs
def test_a_wrong_order_stride_flag_or_id_type_gives_wrong_numbers(models):
    xlite = sdk()
    path, (expected, _) = models["qwen2"]
    good = weights_in(path)
    wide_ids = torch.tensor(PROMPTS[0]).to("npu")
    swapped = [weight.roll(96, 0) for weight in good["mlp_up_gate"]]
    strided = [weight.T.contiguous().T for weight in good["mlp_down"]]
    for hidden in (
        Decoder(xlite, good | {"mlp_up_gate": swapped}).run(range(40)),
        Decoder(xlite, good | {"mlp_down": strided}).run(range(40)),
        Decoder(xlite, good, qkv_bias=False).run(range(40)),
        Decoder(xlite, good).run(range(40), input=wide_ids),
    ):
        assert error(hidden, expected) > 10 * TOLERANCE
    with pytest.raises(RuntimeError, match="mlp_down must be contiguous"):
        Decoder(sdk(version="rc4"), good | {"mlp_down": strided})


@child.runs
def test_weights_are_borrowed_and_a_step_takes_none_of_torchs_memory(models):
    xlite = sdk()
    weights = weights_in(models["llama"][0])
    decoder = Decoder(xlite, weights)
    arguments = decoder.arguments(range(8))
    weights["norm"].zero_()
    torch.npu.reset_peak_memory_stats()
    decoder.model.forward(**arguments)
    assert torch.npu.max_memory_allocated() == torch.npu.memory_allocated()
    assert not arguments["output"][:8].any()


@child.runs
def test_init_refuses_what_does_not_fit_together(models):
    xlite = sdk()
    good = weights_in(models["llama"][0])
    for weights, settings, kind, problem in [
        ({"attn_out": good["attn_out"][:1]}, {}, ValueError, "Mismatched number of layers"),
        ({}, {"qk_norm": True}, ValueError, "mha_q_norm has 0"),
        ({}, {"moe_ep_size": 0}, ValueError, "moe_ep_size must be set"),
        ({}, {"block_size": 256}, ValueError, "up to 128"),
        ({}, {"head_dim": 32, "rope_head_dim": 32}, ValueError, "both be 64"),
        ({"norm": good["norm"].float()}, {}, RuntimeError, "norm must be torch.float16"),
        ({"embed": good["embed"].float()}, {}, RuntimeError, "embed must be torch.float16"),
        ({"norm": good["norm"].cpu()}, {}, RuntimeError, "on the NPU"),
        ({"mlp_down": good["attn_out"]}, {}, RuntimeError, "mlp_down must have shape"),
    ]:
        with pytest.raises(kind, match=problem):
            Decoder(xlite, good | weights, **settings)


@child.runs
def test_forward_refuses_a_bad_step(models):
    xlite = sdk()
    decoder = Decoder(xlite, weights_in(models["llama"][0]))
    good = decoder.arguments(range(20))
    for arguments, problem in [
        (good | {"rt": xlite.Runtime(0)}, "no tensor pool"),
        (good | {"kv_cache": decoder.caches[:1]}, "2 pairs"),
        (good | {"kv_cache": [[empty(5, 8, 16, 16)] * 2] * 2}, "kv_cache must have shape"),
        (good | {"output": empty(19, 64)}, "output's size 19"),
        (good | {"freqs_cis": good["freqs_cis"].float()}, "freqs_cis must be torch.float16"),
        (good | {"curr_stream": 7}, "not a stream"),
        (decoder.arguments(range(20), block_tables_cpu=[[1]]), "block table too small"),
        (decoder.arguments(range(20), block_tables_cpu=[[1, 5]]), "outside the cache"),
        (decoder.arguments(range(20), lens=[45]), "max_m 44"),
        (decoder.arguments(range(20), cached_lens=[29]), "max_seq_len"),
        (decoder.arguments(range(20), cached_lens=[0, 0]), "batchSize"),
        (decoder.arguments(range(20), positions=good["input"]), "positions must be torch.int64"),
    ]:
        with pytest.raises(RuntimeError, match=problem):
            decoder.model.forward(**arguments)


@child.runs
@pytest.mark.parametrize("version", ["rc0", "rc4"])
def test_the_stream_follows_the_output(models, version):
    path, (expected, _) = models["llama"]
    decoder = Decoder(sdk(version=version), weights_in(path))
    arguments = decoder.arguments(range(8))
    decoder.model.forward(*arguments.values(), torch.npu.current_stream().npu_stream)
    assert error(arguments["output"][:8].cpu(), expected[:8]) < TOLERANCE
    with pytest.raises(TypeError, match="aux_outputs"):
        decoder.model.forward(**arguments, aux_outputs=[])


@child.runs
def test_asking_the_pools_size_resets_the_chip(models):
    decoder = Decoder(sdk(), weights_in(models["llama"][0]))
    for _ in range(2):  # One for torch_npu's set, and one for the runtime's.
        torch.npu.synchronize()
        decoder.model.get_tensor_pool_size()
    with pytest.raises(RuntimeError, match="the device was reset"):
        torch.npu.synchronize()


@child.runs
def test_attributes_are_typed_copies_and_a_build_may_lack_one():
    xlite = sdk(lacks="qk_norm")
    meta, tables = xlite.AttnMeta(), [[1]]
    meta.block_tables_cpu = tables
    tables[0].append(2)
    meta.block_tables_cpu.append([3])
    assert meta.block_tables_cpu == [[1]]
    for wrong in ([-1], [1.0], torch.tensor([1])):
        with pytest.raises(TypeError):
            meta.lens = wrong
    config = xlite.ModelConfig()
    assert hasattr(config, "qkv_bias")
    for absent in ("qk_norm", "qk_nrom"):
        assert absent not in dir(config)
        with pytest.raises(AttributeError):
            setattr(config, absent, True)
    assert hasattr(sdk().ModelConfig(), "qk_norm")


@child.runs
def test_the_pool_lies_outside_torch_and_dies_with_its_runtime():
    xlite = sdk()
    free, reserved = torch.npu.mem_get_info()[0], torch.npu.memory_reserved()
    runtime = xlite.Runtime(0)
    with pytest.raises(RuntimeError, match="aclError:207001"):
        runtime.init_tensor_pool(64)
    runtime.init_tensor_pool(8)
    assert (torch.npu.mem_get_info()[0], torch.npu.memory_reserved()) == (free - 8 * MIB, reserved)
    del runtime
    assert torch.npu.mem_get_info()[0] == free


@child.runs
def test_a_310p_is_refused():
    with pytest.raises(RuntimeError, match="no kernels for the Ascend310P3"):
        sdk(soc_version=202).Runtime(0)
