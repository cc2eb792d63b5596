"""The same families on the simulated cards, and the sheets' examples of their layouts."""

import pytest
import torch
import transformers

from bedplate import Engine, SamplingParams, UnsupportedError
from bedplate.builtin.models import BUILTIN_MODELS
from bedplate.plugin import Config, Settings
from bedplate.reference.cache import reference_cache_cost
from bedplate_hpu.cache import HpuCache, cache_cost
from bedplate_hpu.simulator import install_stand_in
from bedplate_npu310p.adjustments import adjustments
from bedplate_npu310p.blocks import kernel_block_size
from models.harness import TOKEN_IDS
from simulation.child import Child
from support.checkpoints import RICHER_FAMILIES
from support.oracle import mean_kl, oracle_logits

child = Child(__file__)
teardown_module = child.close

SMALL = {"simulate": True, "max_model_len": 128, "max_num_seqs": 4, "kv_cache_memory_bytes": "4MiB"}
PROMPTS = [TOKEN_IDS[:1], TOKEN_IDS[5:50], TOKEN_IDS[60:70]]
SCORED = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=0)
GIB = 1 << 30


def published(architecture, family, **settings):
    """The config of transformers' default model of the family, which the sheets work through."""
    spec = BUILTIN_MODELS[architecture].read_spec(
        transformers.AutoConfig.for_model(family).to_dict()
    )
    return Config(model=spec, settings=Settings(**{"block_size": 128, **settings}))


def logprob_errors(folder, outputs):
    errors = []
    for output in outputs:
        expected = oracle_logits(folder, output.prompt_token_ids + output.token_ids[:-1])
        rows = expected[-len(output.token_ids) :].log_softmax(-1)
        errors += [
            abs(row[x.token_id] - x.logprob) for row, x in zip(rows, output.logprobs, strict=True)
        ]
    return torch.tensor(errors)


@pytest.mark.parametrize(
    ("device", "options"),
    [("hpu", {}), ("hpu", {"hpu.mode": "lazy"}), ("npu310p", {}), ("npu", {}), ("cuda", {})],
    ids=str,
)
@pytest.mark.slow
def test_a_hybrid_decodes_in_graphs_that_are_made_at_first_use(checkpoint, device, options):
    """A capture that also ran the step would advance the state twice."""
    folder = checkpoint("qwen3_5_text", "bfloat16")
    with Engine(folder, device=device, options=options, warm_up=False, **SMALL) as engine:
        assert logprob_errors(folder, engine.generate(PROMPTS, SCORED)).mean() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("device", ["hpu", "npu310p"])
def test_each_family_sleeps_swaps_and_saves_or_is_refused(checkpoint, llama, tmp_path, device):
    with Engine(llama, device=device, enforce_eager=True, **SMALL) as engine:
        for family in (*RICHER_FAMILIES, "bert"):
            folder = checkpoint(family, "bfloat16")
            if device == "npu310p" and "deepseek" in family:
                with pytest.raises(UnsupportedError, match=r"latent attention \(MLA\)"):
                    engine.load(folder)
                continue
            answer = engine.embed if family == "bert" else engine.logits
            engine.load(folder)
            before = answer(TOKEN_IDS[:40])
            if family != "bert":
                assert mean_kl(oracle_logits(folder, TOKEN_IDS[:40]), before) < 0.02, family
            engine.sleep(1)
            engine.wake()
            assert torch.equal(answer(TOKEN_IDS[:40]), before), family
            engine.save_sharded_state(tmp_path / family)
            engine.load(tmp_path / family)
            assert torch.equal(answer(TOKEN_IDS[:40]), before), family


@pytest.mark.parametrize("family", [*(x for x in RICHER_FAMILIES if x != "qwen3_moe"), "bert"])
def test_xlite_refuses_them_by_name(checkpoint, family):
    (architecture,) = transformers.AutoConfig.from_pretrained(checkpoint(family)).architectures
    with pytest.raises(UnsupportedError, match=f"'xlite' does not declare .*'ops'.*{architecture}"):
        Engine(checkpoint(family), device="npu", runner="xlite", simulate=True)


def test_the_310p_refuses_an_fp8_cache(llama):
    with pytest.raises(UnsupportedError, match="does not support kv_cache_dtype='fp8'"):
        Engine(llama, device="npu310p", kv_cache_dtype="fp8", **SMALL)


@child.runs
def test_gaudis_defragmenter_moves_fp8_scales_and_no_state():
    install_stand_in()
    raw = {"num_hidden_layers": 2, "num_key_value_heads": 1, "full_attention_interval": 2}
    spec = BUILTIN_MODELS["Qwen3_5ForCausalLM"].read_spec(raw)
    config = Config(model=spec, settings=Settings(kv_cache_dtype="fp8", max_num_seqs=2))
    cache = HpuCache(config, "hpu", 60)
    assert cache.size_bytes == cache_cost(config).total_bytes(60)
    noise = torch.randn(2, 16, 1, 256, generator=torch.Generator().manual_seed(0))
    for block, size in [(3, 0.001), (50, 1000)]:
        cache.write_block(1, block, *noise * size)
        torch.testing.assert_close(
            torch.stack(cache.read_block(1, block)).float(),
            noise * size,
            rtol=0.08,
            atol=size / 1000,
        )
    state = cache.layers[0][1].normal_().cpu()
    before = [torch.stack(cache.read_block(1, block)) for block in (3, 50)]
    cache.swap([(50, 3)])
    assert cache.places[50] == 3
    assert all(map(torch.equal, before, (torch.stack(cache.read_block(1, b)) for b in (3, 50))))
    assert torch.equal(cache.layers[0][1].cpu(), state)


@pytest.mark.parametrize(
    ("architecture", "family"),
    [("Qwen3_5ForCausalLM", "qwen3_5_text"), ("GraniteMoeHybridForCausalLM", "granitemoehybrid")],
)
def test_on_gaudi_a_hybrid_fills_its_whole_budget_without_a_factor(architecture, family):
    config = published(architecture, family, max_num_seqs=64, dtype="bfloat16")
    if family == "granitemoehybrid":  # Its default has no attention; the published ones, a tenth.
        kinds = (["mamba"] * 9 + ["attention"]) * 4
        raw = {"num_hidden_layers": 40, "layer_types": kinds, "num_key_value_heads": 8}
        config = Config(model=BUILTIN_MODELS[architecture].read_spec(raw), settings=config.settings)
    cost = cache_cost(config)
    cache = HpuCache(config, "meta", cost.blocks_within(56 * GIB))
    assert 56 * GIB - cost.bytes_per_block < cache.size_bytes <= 56 * GIB
    assert len(cache.layers[0][1]) == 64 + 1


def test_gaudis_pages_for_a_latent_and_for_fp8():
    deepseek = published("DeepseekV3ForCausalLM", "deepseek_v3", dtype="bfloat16")
    assert cache_cost(deepseek).bytes_per_block == 61 * 147_456
    assert HpuCache(deepseek, "meta", 1).layers[0].values is None
    mistral = published("MistralForCausalLM", "mistral", kv_cache_dtype="fp8")
    # The sheet's 6,144 bytes of scales include some for the whole block, which we do without.
    assert cache_cost(mistral).bytes_per_block == 32 * (262_144 + 4096)


def test_on_the_310p_the_sheets_hybrid_needs_no_larger_block():
    config = published("Qwen3_5ForCausalLM", "qwen3_5_text", max_num_seqs=99)
    changes = {each.setting: each.value for each in adjustments(config)}
    config = Config(model=config.model, settings=config.settings.model_copy(update=changes))
    assert (config.settings.block_size, kernel_block_size(config)) == (128, 64)
    cost = reference_cache_cost(config)
    assert config.state_bytes == 24 * 100 * 1_097_728
    assert cost.bytes_per_block == 8 * 128 * 4096
    assert cost.blocks_within(10_250 << 20) * 128 > config.max_model_len
