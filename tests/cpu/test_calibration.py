"""Saving with calibration."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from bedplate import Engine, RequestError, UnsupportedError
from bedplate.plugin import Weight
from bedplate_cpu.formats import BITS
from bedplate_cpu.portable import portable_codes, read_input_scales
from bedplate_cpu.rounding import round_calibrated
from support.checkpoints import make_checkpoint
from support.cpu_ops import make_ops, packed, randn
from support.oracle import mean_kl, oracle_logits

# From few ids, as real text is from a small part of all that could be written.
TEXTS = torch.randint(5, 17, (9, 100), generator=torch.Generator().manual_seed(0)).tolist()
UNSEEN = TEXTS.pop()


def calibrated(ops, weight, inputs):
    plain = packed(ops, "linear", weight)
    (matrix,) = plain.data.parts
    input_scales = read_input_scales(matrix, weight.shape[1])
    rounded = round_calibrated(weight, input_scales, inputs, BITS[matrix.format])
    portable = portable_codes(matrix.format, *rounded, input_scales)
    return plain, Weight(spec=plain.spec, data=ops.adopt(plain.spec, portable))


@pytest.mark.parametrize("form", ["int4", "int5", "int6"])
def test_errors_move_to_where_the_inputs_are_not(form):
    ops, weight = make_ops("auto", "float32", form), randn(50, 200)
    seen, unseen = (randn(600, 40) @ randn(40, 200, seed=1)).split(500)
    plain, better = (
        (unseen @ (ops.unpack(each) - weight).T).norm() for each in calibrated(ops, weight, seen)
    )
    assert better < 0.3 * plain


@pytest.mark.parametrize("form", ["int4", "int5", "int6"])
def test_without_inputs_it_rounds_as_the_kernels_do(form):
    ops, weight = make_ops("auto", "float32", form), randn(50, 500)
    weight[0, 0] = 100
    plain, same = map(ops.unpack, calibrated(ops, weight, torch.zeros(1, 500)))
    assert (plain - same).norm() < 0.002 * weight.norm()


@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "qwen3_moe", "deepseek_v3", "granitemoehybrid", "gemma4_text"]
)
def test_the_saved_model_is_closer_to_transformers_and_the_engine_is_unchanged(tmp_path, family):
    folder = make_checkpoint(tmp_path / "source", family)
    expected = oracle_logits(folder, UNSEEN)
    with Engine(folder, device="cpu", quantization="int4", max_num_seqs=2) as engine:
        plain = engine.logits(UNSEEN)
        engine.save_sharded_state(tmp_path / "saved", calibration=TEXTS)
        assert torch.equal(engine.logits(UNSEEN), plain)
        engine.load(tmp_path / "saved")
        assert mean_kl(expected, engine.logits(UNSEEN)) < 0.8 * mean_kl(expected, plain)
        with pytest.raises(UnsupportedError, match="Calibrate its original"):
            engine.save_sharded_state(tmp_path / "again", calibration=TEXTS)


def test_what_cannot_be_calibrated_is_refused_and_nothing_is_saved(tiny, tmp_path):
    with Engine(tiny, device="cpu", quantization="int8") as engine:
        with pytest.raises(UnsupportedError, match="int4 or int6"):
            engine.save_sharded_state(tmp_path / "saved", calibration=TEXTS)
        engine.load(tiny, quantization="int6")
        for texts, cause in [([[5], [10**6]], "Calibration text"), ([[5] * 100] * 700, "65,536")]:
            with pytest.raises(RequestError, match=cause):
                engine.save_sharded_state(tmp_path / "saved", calibration=texts)
    assert not list(tmp_path.iterdir())


def test_a_damaged_weight_is_named(tmp_path):
    folder = make_checkpoint(tmp_path / "source")
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.0.mlp.up_proj.weight"][3, 3] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    with (
        Engine(folder, device="cpu", quantization="int4") as engine,
        pytest.raises(UnsupportedError, match=r"'layers\.0\.gate_up'.*not finite"),
    ):
        engine.save_sharded_state(tmp_path / "saved", calibration=TEXTS)


def test_only_the_middle_layers_widening_matrices_have_4_bits(tmp_path):
    folder = make_checkpoint(tmp_path / "source", "deepseek_v3", num_hidden_layers=4)
    with Engine(folder, device="cpu", quantization="int4") as engine:
        engine.save_sharded_state(tmp_path / "saved")
    schemes = json.loads((tmp_path / "saved/bedplate_manifest.json").read_text())["schemes"]
    narrow = [name for name, scheme in schemes.items() if scheme == "normal-int4"]
    assert {name.split(".")[1] for name in narrow} == {"1", "2"}
    assert all(name.endswith("gate_up") for name in narrow)
    assert schemes["head"] == "normal-int6"
