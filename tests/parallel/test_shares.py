"""Dividing a model, with no process started."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bedplate import Engine, SettingsError, UnsupportedError
from bedplate.builtin.models import BUILTIN_MODELS
from bedplate.builtin.models.llama import Llama
from bedplate.checkpoint.describe import describe_model
from bedplate.checkpoint.plain import PlainCheckpoint
from bedplate.modeling.sharding import config_of_rank, weights_of_rank
from bedplate.plugin import Config, Settings, hookimpl
from bedplate.worker.ranks import place_ranks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def ranks_of(model, **sizes):
    config = Config(model=model, settings=Settings(**sizes))
    places = place_ranks(config.settings, ["here"] * config.settings.world_size)
    return [config_of_rank(config, place) for place in places]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"tensor_parallel_size": 2}, r"9 attention heads\. Choose from: 1, 3\."),
        ({"tensor_parallel_size": 9}, r"1536 features in an MLP\. Choose from: 1, 3\."),
        ({"pipeline_parallel_size": 31}, "only 30 layers"),
        ({"data_parallel_size": 2, "executor": "in-process"}, "has one rank.*make 2"),
        ({"data_parallel_size": 10**6}, "1,000,000 ranks"),
        ({"executor": "rey"}, "Did you mean 'ray'"),
        ({"executor": "mpp"}, "Did you mean 'mp'"),
        ({"options": {"ray.address": "auto"}}, "Set executor='ray'"),
    ],
)
def test_what_cannot_work_is_refused_before_any_process_starts(given, words):
    with pytest.raises(SettingsError, match=words):
        Engine(MODEL, **given)


def test_a_plugins_model_is_divided_only_if_it_says_that_it_can_be(llama):
    class Whole(Llama):
        is_divisible = False

    class Supplier:
        @hookimpl
        def bedplate_models(self):
            return {"LlamaForCausalLM": Whole}

    with pytest.raises(UnsupportedError, match="LlamaForCausalLM cannot be divided"):
        Engine(llama, plugins=[Supplier()], pipeline_parallel_size=2)


def test_xlite_refuses_a_pipeline():
    with pytest.raises(UnsupportedError, match=r"'xlite' does not declare.*pipeline_parallel_size"):
        Engine(MODEL, device="npu", runner="xlite", simulate=True, pipeline_parallel_size=2)


@pytest.mark.parametrize(
    ("architecture", "ranks"),
    [("LlamaForCausalLM", 8), ("Qwen3MoeForCausalLM", 8), ("DeepseekV3ForCausalLM", 16)],
)
def test_a_rank_of_a_published_shape_holds_little_more_than_its_part(architecture, ranks):
    model_class = BUILTIN_MODELS[architecture]

    def size(config):
        specs = weights_of_rank(model_class, config)
        return sum(math.prod(spec.shape) for spec in specs if spec.compute is None)

    [whole] = ranks_of(model_class.read_spec({}))
    last = ranks_of(whole.model, tensor_parallel_size=ranks)[-1]
    assert 1 <= size(last) * ranks / size(whole) < 1.05


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(1, 40), st.integers(1, 40))
def test_stages_take_every_layer_once_and_evenly(llama, stages, more):
    _, model = describe_model(PlainCheckpoint(llama), BUILTIN_MODELS)
    model = replace(model, layers=model.layers[:1] * (stages + more - 1))
    ranges = [each.layer_range for each in ranks_of(model, pipeline_parallel_size=stages)]
    assert [index for each in ranges for index in each] == list(range(len(model.layers)))
    assert 0 < len(ranges[-1]) == min(map(len, ranges)) >= max(map(len, ranges)) - 1


def test_local_ranks_count_within_a_machine():
    sizes = Settings(tensor_parallel_size=2, pipeline_parallel_size=2, data_parallel_size=2)
    sixth = place_ranks(sizes, list("aaabbbbb"))[5]
    assert (sixth.local_rank, sixth.local_world_size) == (2, 5)
    assert (sixth.data_rank, sixth.pipeline_rank, sixth.tensor_rank) == (1, 0, 1)
