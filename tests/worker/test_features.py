"""A feature is used only if the device and every runner declare it."""

from dataclasses import dataclass, field, fields, replace
from types import SimpleNamespace

import pytest

from bedplate import Engine, PluginError, SamplingParams, UnsupportedError
from bedplate.builtin.models.llama import Llama
from bedplate.plugin import (
    ALL_LAYERS,
    FEATURES,
    VERSION_1_FEATURES,
    AttentionSpec,
    Batch,
    ExpertsSpec,
    Manifest,
    ModelSpec,
    Ops,
    RopeSpec,
    Runner,
    Step,
    hookimpl,
)
from support.checkpoints import make_checkpoint
from support.reference_device import ReferenceDevice

PLAIN_NAMES = {
    Step: "token_ids query_lens cached_lens block_tables rows state_slots kind group",
    Batch: "token_ids positions rows attention runs",
    ModelSpec: "architecture dtype vocab_size hidden_size intermediate_size max_positions layers "
    "norm_eps activation rope experts task details share_of feeds_stage is_standard",
    RopeSpec: "size theta scaling parameters",
    ExpertsSpec: "num_experts top_k intermediate_size scoring normalises scale num_groups "
    "top_groups group_top_k dense_layers",
    **dict.fromkeys(
        ALL_LAYERS,
        "num_heads num_kv_heads head_size scale sliding_window latent_size rope_size num_groups "
        "key_size value_size conv_width",
    ),
    Ops: "describe pack unpack drop export adopt prepare embed embed_share fill linear "
    "stacked_linear route experts logits rms_norm grouped_rms_norm layer_norm rotary attention "
    "latent_attention encoder_attention causal_conv gated_delta selective_scan activation "
    "gated_activation gate scale add split select_rows all_reduce all_gather apply rotate_heads "
    "delta_rule",
}
"""What version 1 had, and what a plugin can ignore and still be right."""
BY_FEATURE = {
    (Step, "group_tables"): "cache-groups",
    (Step, "state_copies"): "state-snapshots",
    (Ops, "biased_attention"): "relative-bias",
    (Ops, "soft_cap"): "soft-capping",
    (Ops, "sink_attention"): "attention-sinks",
    (Ops, "shared_attention"): "shared-kv",
    (Ops, "clamped_experts"): "clamped-experts",
    (Ops, "scale_features"): "learned-scales",
    (Ops, "add_bias"): "added-biases",
    (Step, "sampling"): "sampling",
    (Ops, "sample"): "sampling",
    (Step, "sequence_ids"): "sequence-ids",
    (Step, "ended_ids"): "sequence-ids",
    (Step, "adapter_slots"): "adapters",
    (Batch, "adapters"): "adapters",
    (Ops, "prepare_adapters"): "adapters",
    (Ops, "select_adapters"): "adapters",
    (Ops, "add_adapters"): "adapters",
    (Ops, "write_slot"): "adapters",
    (ModelSpec, "images"): "images",
    (Step, "images"): "images",
    (Step, "rope_rows"): "images",
    (Batch, "rope_rows"): "images",
    (Ops, "fill_end"): "images",
    (Ops, "patch_attention"): "images",
    (Step, "last_visible"): "image-attention",
}


class Wrapper:
    def __init__(self, features=VERSION_1_FEATURES):
        self.manifest = Manifest(contract=1, name="wrapper", features=features)
        self.steps = []

    @hookimpl
    def bedplate_wrap_graph(self, runner):
        steps = self.steps

        class Noting(Runner):
            def run(self, step):
                steps.append(step)
                return self.inner.run(step)

        return Noting(runner)


def device(*added):
    plugin = ReferenceDevice()
    plugin.manifest = replace(plugin.manifest, features=VERSION_1_FEATURES.union(added))
    return plugin


def test_whatever_is_added_to_the_contract_belongs_to_a_feature():
    for kind, plain in PLAIN_NAMES.items():
        if kind is Ops:
            features = {name: None for name in vars(Ops) if not name.startswith("_")}
        else:
            features = {each.name: each.metadata.get("feature") for each in fields(kind)}
        for name in features.keys() - plain.split():
            assert (features[name] or BY_FEATURE.get((kind, name))) in FEATURES, (kind, name)


def test_what_version_1_had_never_grows():
    assert (len(VERSION_1_FEATURES), len(ALL_LAYERS)) == (12, 5)
    assert FEATURES.keys() > VERSION_1_FEATURES


@pytest.mark.parametrize(
    ("family", "changes", "settings", "feature"),
    [
        ("gpt2", {}, {}, "ops"),
        ("deepseek_v2", {}, {}, "ops"),
        ("llama", {"tie_word_embeddings": True}, {}, "tied-embeddings"),
        ("qwen2", {}, {}, "qkv-bias"),
        ("llama", {"attention_bias": True}, {}, "output-bias"),
        ("llama", {"mlp_bias": True}, {}, "mlp-bias"),
        ("qwen3", {}, {}, "head-norms"),
        ("llama", {"hidden_act": "gelu"}, {}, "activations"),
        ("granitemoehybrid", {}, {}, "multipliers"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, {}, "scaled-rope"),
        ("mistral", {}, {}, "sliding-window"),
        ("llama", {}, {"tensor_parallel_size": 2}, "tensor-parallel"),
        ("llama", {}, {"pipeline_parallel_size": 2}, "pipeline-parallel"),
    ],
    ids=str,
)
def test_a_needed_feature_is_refused_by_name_before_any_weight(
    tmp_path, family, changes, settings, feature
):
    make_checkpoint(tmp_path, family, tokenizer=False, **changes)
    heard, plugins = [], [device(), Wrapper(VERSION_1_FEATURES - {feature})]
    with pytest.raises(UnsupportedError, match=f"'wrapper' does not declare .* '{feature}'"):
        Engine(tmp_path, plugins=plugins, progress=lambda *args: heard.append(args), **settings)
    assert heard == []


def test_experts_need_ops_or_their_own_feature(tmp_path):
    make_checkpoint(tmp_path, "qwen3_moe", tokenizer=False)
    without_ops = VERSION_1_FEATURES - {"ops"}
    with pytest.raises(UnsupportedError, match=r"'wrapper' does not declare .* 'experts'"):
        Engine(tmp_path, plugins=[device(), Wrapper(without_ops)])
    for features in VERSION_1_FEATURES, without_ops | {"experts"}:
        with Engine(tmp_path, plugins=[device(), Wrapper(features)]) as engine:
            assert engine.logits([5, 6]).shape == (2, 300)


def test_a_window_that_covers_the_context_needs_no_feature(tmp_path):
    make_checkpoint(tmp_path, "mistral", tokenizer=False)
    with Engine(tmp_path, plugins=[device(), Wrapper(set())], max_model_len=24) as engine:
        assert engine.plan.config.features == set()


def test_a_new_field_of_a_spec_reaches_only_plugins_that_declare_it(llama):
    @dataclass(frozen=True, kw_only=True)
    class Capped(AttentionSpec):
        cap: float | None = field(default=None, metadata={"feature": "soft-cap"})

    class Capping(Llama):
        @classmethod
        def read_spec(cls, raw):
            spec = super().read_spec(raw)
            return replace(spec, layers=tuple(Capped(**vars(x), cap=30) for x in spec.layers))

    class Supplier:
        @hookimpl
        def bedplate_models(self):
            return {"LlamaForCausalLM": Capping}

    with pytest.raises(UnsupportedError, match=r"device 'reference' .* 'soft-cap'.*another device"):
        Engine(llama, plugins=[device(), Supplier()])
    with Engine(llama, plugins=[device("soft-cap"), Supplier()]) as engine:
        assert engine.plan.config.features == {"soft-cap", "ops"}  # A subclass is not standard.


@pytest.mark.parametrize("is_declared", [False, True])
def test_an_optional_feature_needs_everyone(llama, is_declared):
    wrapper = Wrapper(VERSION_1_FEATURES | {"sampling"} if is_declared else VERSION_1_FEATURES)
    with Engine(llama, plugins=[device("sampling"), wrapper]) as engine:
        engine.generate([5, 6], SamplingParams(max_tokens=2, ignore_eos=True))
        fact = engine.plan.facts["sampling"]
    assert [bool(step.sampling) for step in wrapper.steps] == [is_declared] * 2
    assert fact.startswith("on the device" if is_declared else "on the host: wrapper does not")


def test_features_must_be_a_set(llama):
    with pytest.raises(PluginError, match="not a set of names"):
        Engine(llama, plugins=[Wrapper("sampling")])


def test_steps_name_their_sequences_and_those_that_have_ended(llama):
    wrapper, params = Wrapper({"sequence-ids"}), SamplingParams(max_tokens=20, ignore_eos=True)
    small = {"block_size": 4, "kv_cache_memory_bytes": 1024 * 13, "max_model_len": 40}
    with Engine(llama, plugins=[device("sequence-ids"), wrapper], **small) as engine:
        engine.generate([[n] * 6 for n in range(5, 9)], params)
        assert engine.stats().preemptions
        assert engine.plan.config.folder == llama
        engine.generate([3], SamplingParams(max_tokens=1))
    lengths, ended = {}, set()
    for step in wrapper.steps:
        for name in step.ended_ids:
            del lengths[name]
            ended.add(name)
        for name, cached, new in zip(
            step.sequence_ids, step.cached_lens, step.query_lens, strict=True
        ):
            assert name not in ended
            assert lengths.get(name, cached) == cached
            lengths[name] = cached + new
    assert list(lengths.values()) == [1]
    padded = step.padded(SimpleNamespace(scratch_block=9, scratch_slot=0), 2, 1)
    assert (padded.sequence_ids, padded.ended_ids) == ([*lengths, -1], step.ended_ids)


@pytest.mark.parametrize("is_host", [False, True])
def test_every_packed_weight_is_dropped_exactly_once(llama, is_host):
    held = {}

    class Counting(Ops):
        def pack(self, spec, tensor):
            data = super().pack(spec, tensor)
            held[id(data)] = data
            return data

        def drop(self, weight):
            del held[id(weight.data)]

    class Runtime(ReferenceDevice):
        @hookimpl
        def bedplate_ops(self, device, fallback):
            device.shares_host_memory = lambda: is_host
            return Counting(fallback)

    def cancel(task, done, total):
        if task == "Loading weights" and done > total // 2:
            raise KeyError

    def fail_to_load():
        with pytest.raises(KeyError):
            engine.load(llama, progress=cancel)

    with Engine(llama, plugins=[Runtime()]) as engine:
        count = len(held)
        for action, expected in [
            (engine.sleep, count * is_host),
            (engine.wake, count),
            (engine.sleep, count * is_host),
            (lambda: engine.sleep(2), 0),
            (engine.wake, count),
            (fail_to_load, count),
            (lambda: engine.load(llama, max_model_len=50), count),
            (engine.unload, 0),
            (lambda: engine.load(llama), count),
            (engine.sleep, count * is_host),
        ]:
            action()
            assert len(held) == expected
    assert held == {}


def test_a_runner_is_found_beneath_others():
    class Mine(Runner):
        pass

    mine = Mine(None)
    assert Runner(Runner(mine)).find(Mine) is mine
    with pytest.raises(LookupError, match="Mine"):
        Runner(None).find(Mine)
