"""Unknown schemes are refused before any weight downloads, and damaged tensors by name."""

import copy
import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from bedplate import Engine
from bedplate.plugin import ModelError, UnsupportedError
from bedplate_formats.quantized.config import read_scheme
from formats.packers import SCHEMES, quantize_checkpoint
from formats.test_quantized import TOKENS, UP, open_checkpoint, read_values
from models.harness import edit_config, edit_tensors
from models.stub_hub import REPOSITORY
from models.test_source import hub  # noqa: F401 (it serves `published` to every test)
from support.checkpoints import make_checkpoint

GROUP = "config_groups.group_0."
WEIGHTS = GROUP + "weights."


@pytest.fixture(scope="module")
def packed(llama, tmp_path_factory):
    """Returns a copy of the tiny Llama in a scheme."""
    root = tmp_path_factory.mktemp("packed")

    def make(scheme, target):
        if not (root / scheme).exists():
            quantize_checkpoint(llama, root / scheme, scheme)
        return shutil.copytree(root / scheme, target, dirs_exist_ok=True)

    return make


@pytest.fixture(scope="module")
def published(packed, tmp_path_factory):
    return packed("awq", tmp_path_factory.mktemp("published"))


def changed(scheme, path, value):
    config = place = copy.deepcopy(SCHEMES[scheme].config)
    *parents, key = path.split(".")
    for parent in parents:
        place = place.setdefault(parent, {})
    place[key] = value
    return config


def test_a_known_scheme_is_downloaded_and_runs(hub, published):  # noqa: F811
    with Engine(REPOSITORY) as remote, Engine(published) as local:
        assert torch.equal(remote.logits(TOKENS), local.logits(TOKENS))
    assert "model.safetensors" in hub.downloads


@pytest.mark.parametrize(
    ("config", "culprit"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"group_size": 64, "bits": 4}, "names no quant_method"),
        (changed("awq", "version", "gemv"), "gemv"),
        (changed("ct-mxfp4", GROUP + "format", "nvfp4-pack-quantized"), "nvfp4"),
    ],
)
def test_an_unknown_scheme_is_refused_before_its_weights_download(hub, config, culprit):  # noqa: F811
    whole = json.loads(hub.files["config.json"]) | {"quantization_config": config}
    hub.files["config.json"] = json.dumps(whole).encode()
    with pytest.raises(UnsupportedError, match=culprit):
        Engine(REPOSITORY)
    assert "config.json" in hub.downloads
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("scheme", "path", "value"),
    [
        ("awq", "quant_method", "hqq"),
        ("awq", "version", "marlin"),
        ("awq", "format", "gemv_fast"),
        ("awq", "backend", "llm-awq"),
        ("awq", "zero_point", False),
        ("awq", "bits", 8),
        ("awq", "dynamic", {"+:up": {"group_size": 64}}),
        ("gptq", "bits", 5),
        ("gptq", "group_size", 12),
        ("gptq", "checkpoint_format", "marlin"),
        ("gptq", "is_marlin_format", True),
        ("gptq", "pack_dtype", "int16"),
        ("gptq", "rotation", "hadamard"),
        ("gptq", "meta.rotation", "hadamard"),
        ("gptq", "adapter", {"name": "lora"}),
        ("gptq", "dynamic.+:up.bits", 6),
        ("gptq", "dynamic.+:up.format", "gptq_v2"),
        ("fp8-block", "fmt", "e5m2"),
        ("fp8-block", "scale_fmt", "e4m3"),
        ("fp8-block", "expert_dtype", "fp4"),
        ("ct-w4a16", "format", "marlin-24"),
        ("ct-w4a16", "sparsity_config.format", "sparse-24-bitmask"),
        ("ct-w4a16", "transform_config", {"config_groups": {"u": {"type": "hadamard"}}}),
        ("ct-w4a16", "moe_sparsity_config", {"method": "prune"}),
        ("ct-w4a16", "config_groups.W4A16", ["Linear"]),
        ("ct-w4a16", GROUP + "format", "dense"),
        ("ct-w4a16", GROUP + "novelty", 1),
        ("ct-w4a16", WEIGHTS + "num_bits", 3),
        ("ct-w4a16", WEIGHTS + "type", "codebook"),
        ("ct-w4a16", WEIGHTS + "strategy", "tensor_group"),
        ("ct-w4a16", WEIGHTS + "dynamic", True),
        ("ct-w4a16", WEIGHTS + "actorder", "sideways"),
        ("ct-w8a8", WEIGHTS + "actorder", "group"),
        ("ct-fp8", WEIGHTS + "symmetric", False),
    ],
)
def test_an_unknown_option_is_refused_by_name(scheme, path, value):
    with pytest.raises(UnsupportedError) as caught:
        read_scheme({"quantization_config": changed(scheme, path, value)})
    assert f"quantization_config.{path}={json.dumps(value)}" in str(caught.value)


def test_any_config_is_read_or_refused_in_our_words():
    rng, outcomes = random.Random(0), set()
    odd = [None, True, False, -1, 0, 3, 8, 2**70, 0.5, float("nan"), float("inf"), "", "group"]
    odd += ["block", "float", [], [0, 1], [8, 8], [[1]], {}, {"a": 1}, {"a": {"bits": []}}]
    keys = ["format", "meta", "dynamic", "backend", "actorder", "block_structure", "w_bit"]
    for _ in range(5000):
        config = {"quantization_config": copy.deepcopy(rng.choice([*SCHEMES.values()]).config)}
        for _ in range(rng.randint(1, 3)):
            place = config
            while (inner := [x for x in place.values() if isinstance(x, dict)]) and rng.randrange(
                5
            ):
                place = rng.choice(inner)
            place[rng.choice([*place, rng.choice(keys)])] = copy.deepcopy(rng.choice(odd))
        try:
            read_scheme(config)
            outcomes.add(None)
        except (ModelError, UnsupportedError) as error:
            outcomes.add(type(error))
    assert outcomes == {None, ModelError, UnsupportedError}


def with_first(value):
    return lambda x: torch.cat([x.new_tensor([value]), x.flatten()[1:]]).view(x.shape)


@pytest.mark.parametrize(
    ("scheme", "suffix", "change", "problem"),
    [
        ("fp8-block", "weight_scale_inv", None, "is missing"),
        ("fp8-block", "weight", lambda x: x.bfloat16(), "no use for .*weight_scale_inv"),
        ("fp8-block", "weight", lambda x: x.view(torch.float8_e5m2), "type F8_E5M2"),
        ("fp8-block", "weight", lambda x: x.view(torch.int8), "type I8"),
        ("fp8-small-block", "weight_scale_inv", lambda x: x.T, r"\[1, 4\], not \[4, 1\]"),
        ("fp8-channel", "weight_scale", with_first(float("nan")), "not finite"),
        ("ct-w8a8", "weight_scale", None, "is missing"),
        ("ct-w8a8", "weight", lambda x: x.view(torch.float8_e4m3fn), "no config group"),
        ("ct-w8a8-asym", "weight_zero_point", None, "is missing"),
        ("ct-w4a16-asym", "weight_zero_point", None, "is missing"),
        ("ct-w4a16-actorder", "weight_g_idx", None, "is missing"),
        ("ct-w4a16", "weight_shape", with_first(2**60), "but the codes are"),
        ("ct-w4a16", "weight_packed", None, "lacks the tensor"),
        ("ct-mxfp4", "weight_scale", with_first(255), "not finite"),
        ("awq", "qzeros", None, "is missing"),
        ("awq", "scales", lambda x: x[:1], r"\[1, 96\], not \[2, 96\]"),
        ("awq", "qweight", lambda x: x.float(), "type F32"),
        ("gptq-desc-act", "g_idx", None, "is missing"),
        ("gptq", "g_idx", with_first(2**31 - 1), "32 inputs in each of 2 groups"),
        ("gptq", "g_idx", with_first(-1), "32 inputs in each of 2 groups"),
        ("gptq", "g_idx", with_first(1), "32 inputs in each of 2 groups"),
    ],
)
def test_a_damaged_part_is_refused_by_name(packed, tmp_path, scheme, suffix, change, problem):
    # It alone has more than one group of 64.
    layer = "model.layers.0.mlp.down_proj." if scheme == "gptq-desc-act" else UP

    def damage(tensors):
        part = tensors.pop(layer + suffix)
        if change:
            tensors[layer + suffix] = change(part).contiguous()

    folder = packed(scheme, tmp_path / "model")
    edit_tensors(folder, damage)
    with pytest.raises(ModelError, match=problem) as caught:
        Engine(folder)
    assert layer in str(caught.value)
    assert str(folder) in str(caught.value)


def test_scales_that_fit_two_sizes_of_group_are_refused(packed, tmp_path):
    folder = packed("gptq", tmp_path / "model")
    edit_config(folder, quantization_config=changed("gptq", "dynamic.+:up.group_size", 40))
    with pytest.raises(ModelError, match="fits more than one size of group"):
        read_values(folder)


def test_any_shape_or_type_of_a_part_is_read_or_refused_in_our_words(packed, tmp_path):
    rng, outcomes = random.Random(0), set()
    dtypes = [torch.int8, torch.uint8, torch.int32, torch.int64, torch.half, torch.float8_e4m3fn]

    def damage(x):
        sizes = [0, 1, 2, 3, 8, *x.shape]
        shape = [rng.choice(sizes) for _ in range(rng.choice([0, 1, 2, 2, 2, 3]))]
        if rng.random() < 0.3:
            return torch.ones(x.shape).to(rng.choice(dtypes))
        return torch.ones(shape).to(x.dtype)

    blocks = {"_blocks": torch.ones(2, 8, 2, 16).byte(), "_scales": torch.ones(2, 8, 2).byte()}
    cases = [({"quant_method": "mxfp4"}, {UP + name: x for name, x in blocks.items()})]
    for scheme, packer in SCHEMES.items():
        tensors = load_file(packed(scheme, tmp_path / scheme) / "model.safetensors")
        cases.append((packer.config, {n: x for n, x in tensors.items() if n.startswith(UP)}))
    for config, whole in cases:
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
        for _ in range(25):
            names = rng.sample(sorted(whole), rng.randint(1, 2))
            tensors = whole | {name: damage(whole[name]) for name in names}
            save_file(tensors, tmp_path / "model.safetensors")
            try:
                read_values(tmp_path)
                outcomes.add("read")
            except ModelError as error:
                outcomes.add("named" if "model.safetensors" in str(error) else str(error))
    assert outcomes == {"read", "named"}


def test_a_damaged_layer_that_the_model_skips_does_not_stop_it(tmp_path):
    source = make_checkpoint(tmp_path / "source", "deepseek_v3")
    folder = quantize_checkpoint(source, tmp_path / "model", "fp8-block")
    with Engine(folder) as engine:
        expected = engine.logits(TOKENS)
    skipped = {
        "model.layers.2.eh_proj.weight": torch.ones(2, 2).to(torch.float8_e4m3fn),
        "model.layers.2.mlp.up_proj.weight_scale_inv": torch.ones(2, 2),
    }
    edit_tensors(folder, lambda tensors: tensors.update(skipped))
    assert skipped.keys() <= {tensor.name for tensor in open_checkpoint(folder).tensors()}
    with Engine(folder) as engine:
        assert torch.equal(engine.logits(TOKENS), expected)
