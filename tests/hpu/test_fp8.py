"""FP8 on the simulated Gaudi 2 and 3: checkpoints, and Neural Compressor's files."""

import json

import pytest
import torch
import transformers

from bedplate import Engine, ModelError, SettingsError, UnsupportedError
from bedplate_hpu.fp8.config import read_quant_config
from bedplate_hpu.fp8.methods import Methods
from bedplate_hpu.fp8.scales import GAUDI2, GAUDI3, scales_for
from formats.packers import quantize_checkpoint
from support.checkpoints import make_checkpoint
from support.marks import slow
from support.oracle import mean_kl, oracle_logits
from support.simulated import inspecting, report_of

SMALL = {"max_model_len": 64, "max_num_batched_tokens": 32, "max_num_seqs": 2, "warm_up": False}
TOKENS = [(37 * i + i * i) % 297 + 3 for i in range(60)]
DYNAMIC = {"mode": "QUANTIZE", "scale_method": "maxabs_pcs_pow2", "dynamic_quantization": True}
QKV = "model.layers.0.self_attn.qkv_proj"
# FP8 has three bits of mantissa.
ROUNDING = 0.05


def simulate(model, options=None, **settings):
    options = {"simulator.memory": "64MiB", **(options or {})}
    settings = {**SMALL, "enforce_eager": True, **settings}
    return Engine(model, device="hpu", simulate=True, options=options, **settings)


def write_recipe(folder, name="recipe", **keys):
    path = folder / f"{name}.json"
    path.write_text(json.dumps({"dump_stats_path": str(folder / "stats/inc"), **keys}))
    return path


def write_measurements(folder, peak, layers=2):
    """As Neural Compressor writes them for vllm-gaudi on one card."""
    modules = [
        *(f"self_attn.{name}" for name in ("qkv_proj", "o_proj")),
        *(f"mlp.{name}" for name in ("gate_up_proj", "down_proj")),
        *(f"self_attn.attn.impl.{name}" for name in ("k_cache", "v_cache", "matmul_qk")),
    ]
    node = {"inputs": [[[peak]]], "outputs": [[[1.0]]], "params": {"weight": [[0.5]]}}
    nodes = {f"model.layers.{n}.{module}": node for n in range(layers) for module in modules}
    content = {"GlobalRank": None, "LocalRank": 0, "Mode": "DynamicRange"}
    (folder / "stats").mkdir(exist_ok=True)
    nodes["model.layers.0.self_attn.attn.impl.softmax"] = {"inputs": [[[float("inf")]]]}
    path = folder / "stats/inc_hooks_maxabs_0_1.json"
    path.write_text(json.dumps(content | {"Nodes": nodes | {"lm_head": node}}))
    return path


@pytest.mark.parametrize(
    ("method", "form", "scale"),
    [
        ("maxabs_hw", GAUDI2, 1),
        ("maxabs_hw", GAUDI3, 0.5),
        ("MAXABS_POW2", GAUDI2, 0.5),
        ("maxabs_arbitrary", GAUDI3, 30 / 112),
        ("unit_scale", GAUDI3, 1),
    ],
)
def test_the_scale_of_an_activation_that_peaks_at_30(method, form, scale):
    rule = Methods.model_validate(method).default.activation
    assert scales_for(torch.tensor([30.0]), rule, form).item() == pytest.approx(scale)


def test_aligned_scales_stop_at_the_ends():
    rule, peaks = Methods.model_validate("maxabs_hw").default.activation, torch.tensor([1e-20, 1e9])
    assert scales_for(peaks, rule, GAUDI2).tolist() == [2**-8, 16]
    assert scales_for(peaks, rule, GAUDI3).tolist() == [2**-55, 2**7]


@pytest.mark.parametrize(
    ("family", "scheme", "card", "fact"),
    [
        ("llama", "fp8-tensor", "gaudi2", "8 weights up to 240; 8 have static scales"),
        slow("llama", "fp8-tensor", "gaudi3", "8 weights up to 448; 8 have static scales"),
        slow("qwen2", "ct-fp8", "gaudi2", "8 weights up to 240; 0 have static scales"),
        slow("qwen3", "fp8-small-block", "gaudi3", "8 weights up to 448; 0 have static scales"),
        slow("qwen3_moe", "fp8-tensor", "gaudi2", "8 weights up to 240; 8 have static scales"),
        slow("qwen3_moe", "fp8-small-block", "gaudi2", "8 weights up to 240; 0 have static scales"),
    ],
)
def test_a_checkpoint_runs_on_the_native_ops(tmp_path, family, scheme, card, fact):
    source, plain = make_checkpoint(tmp_path / "source", family), tmp_path / "plain"
    folder = quantize_checkpoint(source, tmp_path / "fp8", scheme, plain=plain)
    with simulate(folder, {"simulator.card": card}, enforce_eager=False) as engine:
        assert engine.plan.facts["FP8"] == fact
        logits = engine.logits(TOKENS)
        assert mean_kl(oracle_logits(plain, TOKENS), logits) < ROUNDING
        engine.load(folder, quantization="fp8")
        assert torch.equal(engine.logits(TOKENS), logits)
        engine.save_sharded_state(tmp_path / "saved")
        engine.load(tmp_path / "saved")
        assert torch.equal(engine.logits(TOKENS), logits)


@pytest.mark.slow
def test_values_past_240_are_refused_if_halving_is_off(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_SCALE_ADJUSTMENT", "0")
    with pytest.raises(ModelError, match="FP8 values above 240"):
        simulate(quantize_checkpoint(llama, tmp_path / "fp8", "fp8-tensor"))


@pytest.mark.parametrize(
    ("family", "ranks"), [("llama", 1), slow("llama", 2), slow("qwen3_moe", 1)]
)
def test_it_measures_and_then_quantises(tmp_path, monkeypatch, family, ranks):
    folder = make_checkpoint(tmp_path / "model", family, dtype="bfloat16")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    peaks = []
    query = model.model.layers[0].self_attn.q_proj
    query.register_forward_pre_hook(lambda _, x: peaks.append(x[0].abs().max().item()))
    wanted = model(torch.tensor([TOKENS])).logits[0].detach()

    monkeypatch.setenv("QUANT_CONFIG", str(write_recipe(tmp_path, method="HOOKS", mode="MEASURE")))
    with simulate(folder, tensor_parallel_size=ranks, enforce_eager=False) as engine:
        assert mean_kl(wanted, engine.logits(TOKENS)) < 0.005
    for rank in range(ranks):
        path = tmp_path / f"stats/inc_hooks_maxabs_{rank}_{ranks}.json"
        nodes = json.loads(path.read_text())["Nodes"]
        assert nodes[QKV]["inputs"] == [[[pytest.approx(peaks[0], rel=0.01)]]]
        assert "model.layers.1.self_attn.attn.impl.v_cache" in nodes

    write_recipe(tmp_path, mode="QUANTIZE", blocklist={"names": ["lm_head"]})
    with simulate(folder, tensor_parallel_size=ranks, kv_cache_dtype="fp8") as engine:
        assert engine.plan.facts["FP8"] == "8 weights up to 240; 8 have static scales"
        assert 0.001 < mean_kl(wanted, engine.logits(TOKENS)) < 2 * ROUNDING


@pytest.mark.parametrize(
    ("options", "scale", "bytes_per_slot"),
    [({}, 1, 32), slow({"simulator.card": "gaudi3", "hpu.dynamic_kv_scales": True}, 0.5, 36)],
)
def test_their_measurements_give_the_scales(llama, tmp_path, options, scale, bytes_per_slot):
    def inspect(config, runner):
        weights = runner.model.weights
        is_blocked = isinstance(weights["layers.1.down"].data, torch.Tensor)
        slots = runner.cache.block_size * (runner.cache.num_blocks + 1)
        size = runner.cache.size_bytes // slots // 4
        return [weights["layers.0.qkv"].data.input_scales.item(), is_blocked, size]

    write_measurements(tmp_path, 30.0)
    recipe = write_recipe(tmp_path, mode="QUANTIZE", blocklist={"names": [r"1\.mlp\.down"]})
    options = {"hpu.quant_config": recipe, **options}
    engine = simulate(llama, options, kv_cache_dtype="fp8", plugins=[inspecting(inspect)])
    assert report_of(engine) == [scale, True, bytes_per_slot]


@pytest.mark.slow
def test_a_blocked_cache_stays_in_bfloat16(llama, tmp_path):
    def inspect(config, runner):
        return [str(layer.keys.data.dtype) for layer in runner.cache.layers]

    recipe = write_recipe(tmp_path, **DYNAMIC, blocklist={"names": [r"layers\.0\..*_cache"]})
    options, plugins = {"hpu.quant_config": recipe}, [inspecting(inspect)]
    engine = simulate(llama, options, kv_cache_dtype="fp8", plugins=plugins)
    assert report_of(engine) == ["torch.bfloat16", "torch.float8_e4m3fn"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "renamed"),
    [
        ("qwen3_5_text", {"in_proj_z": "in_proj_qkvz"}),
        ("mixtral", {".mlp.": ".block_sparse_moe."}),
        ("deepseek_v3", {"q_a_proj": "fused_qkv_a_proj", "self_attn.": "self_attn.mla_attn."}),
    ],
)
def test_modules_are_found_by_the_names_that_vllm_gaudi_gives_them(tmp_path, family, renamed):
    folder = make_checkpoint(tmp_path / "model", family, dtype="bfloat16")
    static = {"hpu.quant_config": write_recipe(tmp_path, "static", mode="QUANTIZE")}
    with simulate(folder, {"hpu.quant_config": write_recipe(tmp_path, mode="MEASURE")}) as engine:
        engine.logits(TOKENS)
        engine.load(folder, options=static)
        logits, path = engine.logits(TOKENS), tmp_path / "stats/inc_hooks_maxabs_0_1.json"
        for ours, theirs in renamed.items():
            assert ours in path.read_text()
            path.write_text(path.read_text().replace(ours, theirs))
        engine.load(folder, options=static)
        assert torch.equal(engine.logits(TOKENS), logits)


def test_a_load_keeps_clears_or_sets_the_config_and_a_rollback_restores_it(llama, tmp_path):
    dynamic = write_recipe(tmp_path, "dynamic", **DYNAMIC)
    static = write_recipe(tmp_path, "static", mode="QUANTIZE")
    write_measurements(tmp_path, 30.0)
    with simulate(llama, {"hpu.quant_config": dynamic}) as engine:

        def after_load(**options):
            engine.load(llama, options={f"hpu.{name}": value for name, value in options.items()})
            return engine.logits(TOKENS)

        first = engine.logits(TOKENS)
        assert torch.equal(after_load(), first)
        assert mean_kl(oracle_logits(llama, TOKENS), after_load(quant_config=None)) < 0.005
        after_load()
        assert "FP8" not in engine.plan.facts
        measured = after_load(quant_config=static)
        assert not torch.equal(measured, first)
        write_measurements(tmp_path, 0.01)
        clipped = after_load(quant_config=static)
        assert mean_kl(measured, clipped) > ROUNDING

        write_measurements(tmp_path, 30.0, layers=1)
        with pytest.raises(SettingsError, match=r"no measurement of model\.layers\.1"):
            after_load(quant_config=static)
        assert torch.equal(engine.logits(TOKENS), clipped)
        assert torch.equal(after_load(), clipped)
        assert torch.equal(after_load(quant_config=dynamic), first)
        with pytest.raises(SettingsError, match=r"A load cannot set the option hpu\.mode"):
            after_load(mode="lazy")


@pytest.mark.parametrize(
    ("keys", "settings", "kind", "words"),
    [
        ({"mode": "QUANTIZE"}, {}, SettingsError, r"no .*inc_hooks_maxabs_0_1\.json.*Measure"),
        ({"mode": "SHAPE"}, {}, SettingsError, r"recipe\.json, at mode"),
        ({"mode": "QUANTIZE", "scale_method": "best"}, {}, SettingsError, "'best' is not one of"),
        (DYNAMIC | {"dynamic_quantization": False}, {}, SettingsError, "needs dynamic_quant"),
        ({"mode": "MEASURE", "blocklist": {"names": ["("]}}, {}, SettingsError, "blocklist.names"),
        (
            {"mode": "MEASURE", "blocklist": {"names": ["a{" + "9" * 20 + "}"]}},
            {},
            SettingsError,
            "large",
        ),
        ({"mode": "MEASURE", "dump_stats_path": "a\0"}, {}, SettingsError, "at dump_stats_path"),
        ({"mode": "QUANTIZE", "dump_stats_path": "a" * 300 + "/b"}, {}, SettingsError, "too long"),
        ({"mode": "MEASURE"}, {"data_parallel_size": 2}, UnsupportedError, "the same files"),
    ],
)
def test_a_bad_recipe_is_explained(llama, tmp_path, keys, settings, kind, words):
    with pytest.raises(kind, match=words):
        simulate(llama, {"hpu.quant_config": write_recipe(tmp_path, **keys)}, **settings)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_from_another_editor_reads_the_same(tmp_path, encoding):
    path = write_recipe(tmp_path, **DYNAMIC)
    clean = read_quant_config(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4), encoding, newline="\r\n")
    assert read_quant_config(path) == clean
