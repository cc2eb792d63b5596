"""What needs no SDK. The figures are worked from vllm-ascend's rules for the 310P."""

import sys
from types import SimpleNamespace

import pytest

from bedplate import Engine, SettingsError, UnsupportedError
from bedplate.plugin import AttentionSpec, Settings, Step
from bedplate.reference.cache import reference_cache_cost
from bedplate.worker.config import configure_worker
from bedplate_ascend import discovery
from bedplate_ascend.budget import itemise_memory
from bedplate_npu310p import hooks as npu310p
from bedplate_npu310p.blocks import kernel_block_size, split_table
from bedplate_npu310p.host_memory import read_host_memory
from bedplate_xlite.npu import hooks as npu
from support.checkpoints import make_checkpoint

MIB = 1 << 20
USE = {"weights": 15_600 * MIB, "activations": 1_200 * MIB, "outside torch": 2_300 * MIB}


def config_of(head_size, block_size, layers=1):
    layer = AttentionSpec(num_heads=8, num_kv_heads=8, head_size=head_size, scale=1)
    return SimpleNamespace(
        model=SimpleNamespace(layers=[layer] * layers),
        settings=Settings(block_size=block_size),
        kv_cache_dtype="float16",
        state_bytes=0,
    )


def test_half_of_what_is_left_goes_to_the_cache():
    budget = itemise_memory(44_000 * MIB, USE, utilization=0.9, workspace_share=0.5)
    assert budget.cache_bytes == 10_250 * MIB
    cost = reference_cache_cost(config_of(128, 128, layers=36))
    assert cost.bytes_per_block == 18 * MIB
    # One of the 569 is the scratch block.
    assert cost.blocks_within(budget.cache_bytes) + 1 == 569


def test_the_share_is_an_option_and_the_budget_is_never_negative():
    whole = itemise_memory(44_000 * MIB, USE, utilization=0.9, workspace_share=0)
    assert whole.cache_bytes == 20_500 * MIB
    short = itemise_memory(44_000 * MIB, USE, utilization=0.3, workspace_share=0.5)
    assert short.cache_bytes == 0
    assert all(item.size_bytes > 0 for item in short.items)


def test_the_hosts_memory_is_read_for_rc_mode(tmp_path):
    meminfo = tmp_path / "meminfo"
    meminfo.write_text(
        "MemTotal: 2048 kB\nMemFree: 1 kB\nMemAvailable: 1024 kB\nHugePages_Total: 0\n"
    )
    assert read_host_memory(meminfo) == (MIB, 2 * MIB)


@pytest.mark.parametrize(
    ("head_size", "block_size", "expected"),
    [(128, 128, 128), (256, 128, 64), (128, 64, 64), (64, 192, 64), (144, 256, 64), (16, 384, 128)],
)
def test_kernel_blocks_fit_and_divide(head_size, block_size, expected):
    assert kernel_block_size(config_of(head_size, block_size)) == expected


def test_splitting_a_table_keeps_the_slots():
    assert split_table([5, 9], 2) == [10, 11, 18, 19]
    step = Step(token_ids=[0], query_lens=[1], cached_lens=[200], block_tables=[[5, 9]], rows=[])
    assert step.slots(128) == [1224]
    assert divmod(1224, 64) == (split_table([5, 9], 2)[200 // 64], 8) == (19, 8)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"dtype": "float16", "block_size": 128}),
        ({"dtype": "float16", "block_size": 64}, {}),
        ({"dtype": "float32", "block_size": 80}, {"dtype": "float16", "block_size": 128}),
        (
            {"dtype": "float16", "block_size": 192, "kv_cache_dtype": "bfloat16"},
            {"kv_cache_dtype": "float16"},
        ),
    ],
)
def test_adjustments(llama, settings, expected):
    settings = {"device": "npu310p", "simulate": True, **settings}
    launch = configure_worker(llama, settings, options={}, plugins=[], progress=lambda *_: None)
    assert {each.setting: each.value for each in launch.config.adjustments} == expected


@pytest.mark.parametrize("head_size", [272, 24])
def test_a_head_that_the_kernels_cannot_take_is_refused_before_the_weights(tmp_path, head_size):
    folder = make_checkpoint(tmp_path, head_dim=head_size, tokenizer=False)
    (folder / "model.safetensors").write_bytes(b"never read")
    with pytest.raises(UnsupportedError, match=f"head size is {head_size}.*up to 256"):
        Engine(folder, device="npu310p", simulate=True)


@pytest.mark.parametrize("option", ["workspace_share=1", "capture_sizes=0", "capture_sizes="])
def test_bad_options_are_named(llama, option):
    name, value = option.split("=")
    with pytest.raises(SettingsError, match=f"npu310p.{name}"):
        Engine(llama, device="npu310p", simulate=True, options={f"npu310p.{name}": value})


@pytest.fixture
def probes(tmp_path, monkeypatch):
    """Return the two devices' probes of a made-up machine."""

    def probe(chips, pci=(), has_sdk=True):
        (tmp_path / "dev").mkdir()
        for name in ("davinci_manager", *(f"davinci{index}" for index in range(chips))):
            (tmp_path / "dev" / name).touch()
        for index, (kind, device) in enumerate([("0x060400", "0xa120"), *pci]):
            folder = tmp_path / f"sys/bus/pci/devices/0000:0{index}:00.0"
            folder.mkdir(parents=True)
            for name, text in {"vendor": "0x19e5", "class": kind, "device": device}.items():
                (folder / name).write_text(f"{text}\n")
        monkeypatch.setattr(sys, "path", [str(tmp_path)])
        if has_sdk:
            (tmp_path / "torch_npu.py").write_text("raise AssertionError('imported')")
        for hooks in (npu310p, npu):
            monkeypatch.setattr(hooks, "find_hardware", lambda: discovery.find_hardware(tmp_path))
        return npu310p.bedplate_probe(), npu.bedplate_probe()

    return probe


def test_a_duo_card_is_the_310ps(probes):
    ours, other = probes(2, [("0x120000", "0xd500")])
    assert (ours.present, ours.detail) == (True, "2 Ascend chips")
    assert not other.present
    assert "'npu310p'" in other.detail


def test_another_card_is_the_npus(probes):
    other, ours = probes(1, [("0x120000", "0xd802")])
    assert (ours.present, other.present) == (True, False)


def test_a_chip_on_no_card_is_tried_as_a_310p_first(probes):
    first, second = probes(1)
    assert first.present
    assert first.priority > second.priority


def test_a_missing_sdk_is_named(probes):
    probe, _ = probes(1, has_sdk=False)
    assert not probe.present
    assert "torch_npu is missing" in probe.detail
