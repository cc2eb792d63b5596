"""A family written with `bedplate.modeling` runs, and its author's mistakes are named."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest
import torch

from bedplate import Engine, ModelError, modeling
from bedplate.builtin.models import BUILTIN_MODELS
from bedplate.checkpoint.describe import describe_model
from bedplate.checkpoint.plain import PlainCheckpoint
from bedplate.modeling import Attention, DecoderLayer, GatedMlp, Linear
from bedplate.modeling.sharding import check_division, config_of_rank, weights_of_rank
from bedplate.plugin import Config, Placement, Section, Settings, Split, WeightSpec, hookimpl
from models.harness import TOKEN_IDS, TOLERANCE, distance, edit_tensors, load, run
from support.checkpoints import FAMILIES, RICHER_FAMILIES, make_checkpoint
from support.marks import slow
from support.oracle import mean_kl, oracle_logits

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
SMALL = {"device": "cpu", "max_model_len": 128, "max_num_seqs": 1, "kv_cache_memory_bytes": "4MiB"}
Llama = BUILTIN_MODELS["LlamaForCausalLM"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("llama"), tokenizer=False, attention_bias=True)


@pytest.fixture
def arcee():
    module = ModuleType("arcee")
    exec(re.search(r"(?s)```python\n(.*?)```", PAGE)[1], vars(module))
    return module


def supplying(architecture, model_class):
    class Supplier:
        @hookimpl
        def bedplate_models(self):
            return {architecture: model_class}

    return Supplier()


def with_weights(change):
    class Changed(Llama):
        @classmethod
        def weight_specs(cls, config):
            return change(super().weight_specs(config))

    return Changed


def on_two_ranks(folder):
    _, spec = describe_model(PlainCheckpoint(folder), BUILTIN_MODELS)
    return Config(model=spec, settings=Settings(tensor_parallel_size=2))


@pytest.mark.parametrize(
    ("changes", "sizes"),
    [
        ({}, {}),
        ({"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, {}),
        slow({"mlp_bias": True}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
    ],
    ids=str,
)
def test_the_family_in_the_docs_matches_transformers(tmp_path, arcee, changes, sizes):
    make_checkpoint(tmp_path, "arcee", tokenizer=False, **changes)
    plugin = supplying("ArceeForCausalLM", arcee.Arcee) if sizes else arcee
    with Engine(tmp_path, plugins=[plugin], **SMALL, **sizes) as engine:
        assert mean_kl(oracle_logits(tmp_path, TOKEN_IDS), engine.logits(TOKEN_IDS)) < 1e-8


def olmo2():
    """Return a family that normalises all its heads together. A local class can go to a rank."""

    def norm_over_heads(layer, name):
        ops, norm = layer.ops, modeling.RmsNorm(layer, name)
        size, rank = layer.weight(name).spec.shape[0], layer.config.placement.tensor_rank
        ranks = layer.config.settings.tensor_parallel_size

        def forward(x):
            whole, width = ops.all_gather(x), x.shape[1]
            # With more ranks than KV heads, neighbouring ranks have copies of one head.
            copies = ranks * width // size
            whole = ops.apply(
                "drop copies of heads",
                lambda every: every.unflatten(1, (-1, copies, width))[:, :, 0].flatten(1),
                whole,
            )
            return ops.split(norm(whole), [width] * (size // width))[rank // copies]

        return forward

    class Olmo2(modeling.Decoder):
        @classmethod
        def read_spec(cls, raw):
            return modeling.read_decoder_spec(modeling.Fields(raw))

        @classmethod
        def list_layer_weights(cls, weights, model, index):
            spec = model.layers[index]
            Attention.list_weights(weights, model, index)
            GatedMlp.list_weights(weights, model)
            weights.norm("attention_norm", "post_attention_layernorm", model.hidden_size)
            weights.norm("mlp_norm", "post_feedforward_layernorm", model.hidden_size)
            weights.norm("q_norm", "self_attn.q_norm", spec.num_heads * spec.head_size)
            weights.norm("k_norm", "self_attn.k_norm", spec.num_kv_heads * spec.head_size)

        def make_layer(self, layer):
            ops, attention, mlp = layer.ops, Attention(layer), GatedMlp(layer)
            q_norm, k_norm = (norm_over_heads(layer, f"{x}_norm") for x in "qk")
            first, second = (modeling.RmsNorm(layer, f"{x}_norm") for x in ("attention", "mlp"))

            def forward(hidden, batch, layer_cache):
                query, key, value = ops.split(attention.qkv(hidden), attention.sizes)
                attended = attention.attend(q_norm(query), k_norm(key), value, batch, layer_cache)
                hidden = ops.add(hidden, first(ops.all_reduce(attention.output(attended))))
                return ops.add(hidden, second(ops.all_reduce(mlp(hidden))))

            return forward

    return supplying("Olmo2ForCausalLM", Olmo2)


@pytest.mark.parametrize("ranks", [1, 2, slow(4)])
def test_a_norm_over_all_heads_matches_transformers(tmp_path, ranks):
    """Four ranks have copies of the two KV heads."""
    make_checkpoint(tmp_path, "olmo2", tokenizer=False)
    with Engine(tmp_path, plugins=[olmo2()], tensor_parallel_size=ranks, **SMALL) as engine:
        assert mean_kl(oracle_logits(tmp_path, TOKEN_IDS), engine.logits(TOKEN_IDS)) < 1e-8


def test_a_misspelt_stored_name_is_shown_beside_the_right_one(folder):
    def misspell(spec):
        sources = [replace(x, name=x.name.replace("o_proj", "o_porj")) for x in spec.sources]
        return replace(spec, sources=tuple(sources))

    misspelt = with_weights(lambda specs: list(map(misspell, specs)))
    with pytest.raises(ModelError, match=r"0\.self_attn\.o_porj.*It has '.*0\.self_attn\.o_proj"):
        load(folder, models={"LlamaForCausalLM": misspelt})


def test_the_docs_name_every_public_part():
    assert [name for name in modeling.__all__ if f"`{name}`" not in PAGE] == []


def test_the_parts_import_no_torch():
    program = "import sys, bedplate.modeling; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_plugins_tied_model_is_untied_by_a_different_head(tmp_path, arcee):
    make_checkpoint(tmp_path, "arcee", tokenizer=False, tie_word_embeddings=True)
    edit_tensors(tmp_path, lambda t: t.update({"lm_head.weight": -t["model.embed_tokens.weight"]}))
    model = load(tmp_path, models=arcee.bedplate_models())
    assert distance(run(model), oracle_logits(tmp_path, TOKEN_IDS)) < TOLERANCE


def test_asking_for_a_misspelt_weight_is_an_error(folder):
    class Misspelt(Llama):
        def make_layer(self, layer):
            return Linear(layer, "gate_pu")

    with pytest.raises(ModelError, match=r"Misspelt .* 'gate_pu'.* Did you mean 'gate_up'"):
        Engine(folder, plugins=[supplying("LlamaForCausalLM", Misspelt)], **SMALL)


def test_listing_a_misspelt_bias_is_an_error(folder):
    """A bias is optional, so the model would otherwise run without it."""
    misspelt = with_weights(
        lambda specs: [replace(x, name=x.name.replace("qkv_bias", "qkv_bais")) for x in specs]
    )
    with pytest.raises(ModelError, match="'qkv_bais' for layer 0, but no block takes it"):
        load(folder, models={"LlamaForCausalLM": misspelt})


def test_a_weight_that_no_block_takes_is_an_error(tmp_path):
    class Forgetful(BUILTIN_MODELS["Qwen3ForCausalLM"]):
        def make_layer(self, layer):
            projections = Linear(layer, "qkv"), Linear(layer, "attention_output")
            return DecoderLayer(layer, projections, GatedMlp(layer))

    make_checkpoint(tmp_path, "qwen3", tokenizer=False)
    with pytest.raises(ModelError, match="Forgetful lists the weight 'q_norm'"):
        load(tmp_path, models={"Qwen3ForCausalLM": Forgetful})


def test_listing_a_name_twice_is_an_error():
    layer = modeling.WeightList().layer(3, "blocks.3.")
    layer.norm("q_norm", "query_norm", 8)
    with pytest.raises(ModelError, match=r"'layers\.3\.q_norm' twice"):
        layer.norm("q_norm", "key_norm", 8)


@pytest.mark.parametrize(
    ("name", "sharding", "words"),
    [
        ("layers.0.sinks", None, "does not say how it is sharded"),
        ("head_bias", None, "does not say how it is sharded"),
        ("layers.0.sinks", "replicate", "does not say how it is sharded"),
        ("layers.0.sinks", Split(0, (Section(2),)), r"shape \[4\], but its sharding covers 2"),
        ("layers.0.sinks", Split(1, (Section(4),)), "along axis 1"),
    ],
)
def test_a_missing_or_wrong_sharding_is_refused_before_any_rank_starts(
    folder, name, sharding, words
):
    extra = WeightSpec(name=name, role="parameter", shape=(4,), sharding=sharding)
    plugin = supplying("LlamaForCausalLM", with_weights(lambda specs: [*specs, extra]))
    with pytest.raises(ModelError, match=f"'{name}' of LlamaForCausalLM.*{words}"):
        Engine(folder, plugins=[plugin], tensor_parallel_size=2, **SMALL)


@pytest.mark.parametrize(
    ("sharding", "second_rank"),
    [
        ("replicated", [1, 2, 3, 4, 5, 6]),
        ("first_rank", [0] * 6),
        (Split(0, (Section(2, 2), Section(2))), [3, 4, 6]),
        (Split(0, (Section(4), Section(1, 2, may_repeat=True))), [3, 4, 5, 6]),
    ],
    ids=str,
)
def test_a_weight_of_any_name_is_sharded_as_it_says(folder, sharding, second_rank):
    extra = WeightSpec(
        name="layers.1.sinks",
        role="parameter",
        shape=(6,),
        compute=lambda: torch.arange(1, 7),
        sharding=sharding,
    )
    model_class, config = with_weights(lambda specs: [*specs, extra]), on_two_ranks(folder)
    check_division(model_class, config)
    *_, shard = weights_of_rank(model_class, config_of_rank(config, Placement(tensor_rank=1)))
    assert (shard.shape, shard.compute().tolist()) == ((len(second_rank),), second_rank)


def test_a_norm_of_any_name_is_replicated(folder):
    extra = WeightSpec(name="layers.0.post_norm", role="norm", shape=(64,))
    model_class, config = with_weights(lambda specs: [*specs, extra]), on_two_ranks(folder)
    *_, shard = weights_of_rank(model_class, config_of_rank(config, Placement(tensor_rank=1)))
    assert (shard.shape, shard.sharding) == ((64,), "replicated")


@pytest.mark.parametrize("family", [*FAMILIES, *RICHER_FAMILIES, "bert"])
def test_canonical_names_alone_are_sharded_as_the_family_states(tmp_path, family):
    """Models that were written before `sharding` existed rely on this."""
    biases = {"attention_bias": True, "mlp_bias": True, "mamba_proj_bias": True}
    config = on_two_ranks(make_checkpoint(tmp_path, family, tokenizer=False, **biases))
    stating = BUILTIN_MODELS[config.model.architecture]

    class Silent(stating):
        @classmethod
        def weight_specs(cls, config):
            return [replace(spec, sharding=None) for spec in super().weight_specs(config)]

    stated = {spec.name: spec.sharding for spec in stating.weight_specs(config)}
    implied = weights_of_rank(Silent, config_of_rank(config, Placement()))
    assert {spec.name: spec.sharding for spec in implied} == stated
