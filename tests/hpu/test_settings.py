"""What is decided before torch is imported: the probe, adjustments, options and variables."""

import dataclasses
import sys

import pytest

from bedplate import Engine, SettingsError, UnsupportedError
from bedplate.plugin import LatentAttentionSpec, Placement
from bedplate.worker.config import configure_worker
from bedplate_hpu import hooks
from bedplate_hpu.options import HpuOptions
from bedplate_hpu.probe import probe
from bedplate_hpu.variables import bridge_environment, ignored_variables, read_options


def add_card(folder, index, kind):
    path = folder / f"accel{index}/device/device_type"
    path.parent.mkdir(parents=True)
    path.write_text(f"{kind}\n")


def test_the_probe_needs_a_gaudi_and_the_whole_sdk(tmp_path, monkeypatch):
    add_card(tmp_path, 0, "OTHER")
    assert "no Gaudi card" in probe(tmp_path).detail
    add_card(tmp_path, 1, "GAUDI3")
    add_card(tmp_path, 2, "GAUDI3")
    parent = tmp_path / "site/habana_frameworks"
    parent.mkdir(parents=True)
    (parent / "__init__.py").write_text("raise AssertionError('imported')")
    monkeypatch.syspath_prepend(parent.parent)
    alone = probe(tmp_path)
    assert not alone.present
    assert "habana_frameworks.torch is missing" in alone.detail

    (parent / "torch.py").touch()
    monkeypatch.setattr(sys, "path_importer_cache", {})
    assert (probe(tmp_path).present, probe(tmp_path).detail) == (True, "2 × GAUDI3")


@pytest.mark.parametrize(
    ("variables", "options", "settings", "expected"),
    [
        ({}, {}, {}, {"block_size": 128}),
        ({}, {}, {"block_size": 32, "dtype": "float16"}, {"dtype": "bfloat16"}),
        ({}, {}, {"block_size": 32, "dtype": "float32"}, {"dtype": "bfloat16"}),
        ({}, {}, {"block_size": 32, "kv_cache_dtype": "float16"}, {"kv_cache_dtype": "bfloat16"}),
        ({}, {"hpu.mode": "eager"}, {"block_size": 32}, {"enforce_eager": True}),
        ({"VLLM_CONTIGUOUS_PA": "1"}, {}, {"block_size": 32}, {"enable_prefix_caching": False}),
        ({"VLLM_SKIP_WARMUP": "true"}, {}, {"block_size": 32}, {"warm_up": False}),
        ({"VLLM_SKIP_WARMUP": "0"}, {}, {"block_size": 32}, {}),
        ({"VLLM_SKIP_WARMUP": "1"}, {}, {"block_size": 32, "warm_up": True}, {}),
    ],
)
def test_adjustments(llama, monkeypatch, variables, options, settings, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = {"device": "hpu", "simulate": True, **settings}
    launch = configure_worker(
        llama, settings, options=options, plugins=[], progress=lambda *_: None
    )
    assert {each.setting: each.value for each in launch.config.adjustments} == expected


@pytest.mark.parametrize(
    ("name", "text", "option", "value"),
    [
        ("VLLM_GRAPH_RESERVED_MEM", " 0.25 ", "graph_reserve", 0.25),
        ("VLLM_BUCKETING_STRATEGY", "lin", "bucketing", "linear"),
        ("VLLM_CONFIG_HIDDEN_LAYERS", "4", "layers_per_launch", 4),
        ("VLLM_CONTIGUOUS_PA", "True", "contiguous", True),
        ("VLLM_PROMPT_QUERY_BUCKET_STEP", "256", "prompt_query_step", 256),
        ("VLLM_PROMPT_CTX_BUCKET_MAX", "0", "prompt_context_max", 0),
        ("VLLM_DECODE_BS_BUCKET_MIN", "4", "decode_batch_min", 4),
        ("VLLM_DECODE_BLOCK_BUCKET_MAX", "64", "decode_blocks_max", 64),
        ("PT_HPU_LAZY_MODE", "1", "mode", "lazy"),
    ],
)
def test_variables_stand_for_options(make_config, monkeypatch, name, text, option, value):
    monkeypatch.setenv(name, text)
    assert getattr(read_options(make_config()), option) == value


def test_an_option_beats_its_variable(make_config, monkeypatch):
    monkeypatch.setenv("VLLM_GRAPH_RESERVED_MEM", "7")
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    options = read_options(make_config({"graph_reserve": 0.1, "mode": "compile"}))
    assert (options.graph_reserve, options.mode) == (0.1, "compile")


def test_contiguous_mode_is_the_default_without_prefix_caching(make_config):
    assert not read_options(make_config()).contiguous
    assert read_options(make_config(enable_prefix_caching=False)).contiguous
    assert not read_options(make_config({"contiguous": 0}, enable_prefix_caching=False)).contiguous


def test_a_reserve_that_is_no_number_warns_and_gives_the_default(make_config, monkeypatch):
    monkeypatch.setenv("VLLM_GRAPH_RESERVED_MEM", "lots")
    monkeypatch.setenv("VLLM_PROMPT_BS_BUCKET_MAX", "16")
    assert read_options(make_config()).graph_reserve == 0.1
    reserve, batch = ignored_variables()
    assert reserve.startswith("VLLM_GRAPH_RESERVED_MEM is 'lots'")
    assert batch.startswith("VLLM_PROMPT_BS_BUCKET_MAX is ignored")


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("VLLM_GRAPH_RESERVED_MEM", "1.5", SettingsError),
        ("VLLM_GRAPH_RESERVED_MEM", "nan", SettingsError),
        ("VLLM_BUCKETING_STRATEGY", "pad", SettingsError),
        ("VLLM_DECODE_BS_BUCKET_STEP", "0", SettingsError),
        ("VLLM_SKIP_WARMUP", "perhaps", SettingsError),
        ("QUANT_CONFIG", "absent.json", SettingsError),
    ],
)
def test_variables_are_refused_by_name(llama, monkeypatch, name, text, kind):
    monkeypatch.setenv(name, text)
    with pytest.raises(kind, match=name):
        Engine(llama, device="hpu", simulate=True)


def test_an_fp8_cache_for_latent_attention_is_refused(make_config):
    config = make_config(kv_cache_dtype="fp8")
    latent = LatentAttentionSpec(num_heads=1, latent_size=512, rope_size=64, scale=1)
    model = dataclasses.replace(config.model, layers=(latent,))
    with pytest.raises(UnsupportedError, match="latent attention"):
        hooks.bedplate_adjust_config(dataclasses.replace(config, model=model))


def test_the_older_name_of_the_prompts_axis_is_read(make_config, monkeypatch):
    monkeypatch.setenv("VLLM_PROMPT_SEQ_BUCKET_STEP", "64")
    assert read_options(make_config()).prompt_query_step == 64
    monkeypatch.setenv("VLLM_PROMPT_QUERY_BUCKET_STEP", "32")
    assert read_options(make_config()).prompt_query_step == 32


def test_the_environment(make_config, tmp_path, monkeypatch):
    assert hooks.bedplate_environment(make_config(), Placement()) == {
        "PT_HPU_LAZY_MODE": "0",
        "PT_HPU_WEIGHT_SHARING": "0",
        "FUSER_ENABLE_MULTI_THREADED_INVOCATIONS": "1",
    }
    monkeypatch.setenv("PT_HPU_WEIGHT_SHARING", "1")
    config = make_config({"mode": "lazy", "recipe_cache": tmp_path, "recipe_cache_mb": 100})
    assert hooks.bedplate_environment(config, Placement(world_size=2)) == {
        "PT_HPU_LAZY_MODE": "1",
        "PT_HPU_ENABLE_LAZY_COLLECTIVES": "true",
        "PT_HPU_RECIPE_CACHE_CONFIG": f"{tmp_path},false,100",
    }


def test_a_recipe_folder_cannot_smuggle_in_other_fields(llama):
    with pytest.raises(SettingsError, match=r"hpu\.recipe_cache.*comma"):
        Engine(llama, device="hpu", simulate=True, options={"hpu.recipe_cache": "graphs,true"})


@pytest.mark.parametrize(
    ("variables", "module"),
    [
        ({}, None),
        ({"HABANA_VISIBLE_MODULES": "6, 7"}, "6"),
        ({"HABANA_VISIBLE_MODULES": "6,7", "HLS_MODULE_ID": "7"}, None),
    ],
)
def test_the_first_visible_module_is_taken(monkeypatch, variables, module):
    for name in ("HABANA_VISIBLE_MODULES", "HLS_MODULE_ID"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert bridge_environment(HpuOptions(), Placement()).get("HLS_MODULE_ID") == module
