"""Decoder embedders, newer encoders, rerankers and classifiers, against their own libraries."""

import asyncio
import json
from random import Random

import numpy as np
import pytest
import torch
import transformers

from bedplate import (
    AsyncEngine,
    ContextLengthError,
    Engine,
    ModelError,
    RequestError,
    UnsupportedError,
)
from bedplate.builtin.tokenizer.loading import load_tokenizer
from bedplate.engine.tokenizer import Tokenizer
from bedplate_cpu import _native
from families.test_embeddings import INPUTS, TEXTS, sentence_transformer, write_recipe
from models.harness import edit_config
from support.checkpoints import make_checkpoint
from support.marks import slow
from support.oracle import PROSE
from support.reference_device import ReferenceDevice

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "AutoModelForSequenceClassification"
GENERAL = "config_sentence_transformers.json"
LONG = [*INPUTS, (INPUTS[-1] * 2)[:300]]  # past a chunk of keys
BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)


def devices():
    yield {"plugins": [ReferenceDevice()]}
    yield from ({"options": {"cpu.kernels": level}} for level in _native.supported_levels())


@pytest.mark.parametrize(
    ("family", "changes"), [("mpnet", {}), ("modernbert", {}), ("modernbert", BIASES)], ids=str
)
def test_tiny_encoders_match_transformers(tmp_path, family, changes):
    model = transformers.AutoModel.from_pretrained(make_checkpoint(tmp_path, family, **changes))
    with torch.no_grad():
        expected = [model(torch.tensor([ids])).last_hidden_state[0].mean(0) for ids in LONG]
    for device in devices():
        with Engine(tmp_path, **device) as engine:
            torch.testing.assert_close(engine.embed(LONG), torch.stack(expected), atol=2e-5, rtol=0)


@pytest.mark.slow
def test_the_real_mpnet_matches_sentence_transformers():
    model = "sentence-transformers/all-mpnet-base-v2"
    theirs = sentence_transformer(model).encode([*TEXTS, PROSE], convert_to_tensor=True)
    with Engine(model) as engine:
        ours = engine.embed([*TEXTS, PROSE], truncate=True)
    assert torch.cosine_similarity(ours, theirs).min() > 0.99999


@pytest.mark.parametrize(
    ("family", "kind"),
    [("qwen3", "AutoModel"), ("qwen3", "AutoModelForCausalLM"), ("mistral", "AutoModel")],
)
def test_a_decoder_embeds_with_named_prompts_and_fewer_dimensions(tmp_path, family, kind):
    base = make_checkpoint(tmp_path / "base", family, kind=kind)
    transformers.AutoTokenizer.from_pretrained(base, pad_token="<|endoftext|>").save_pretrained(
        base
    )
    write_recipe(base, {"pooling_mode_lasttoken": True}, "Normalize")
    (base / "config_sentence_transformers.json").write_text('{"prompts": {"query": "Find: "}}')
    oracle, texts = sentence_transformer(str(base)), ["One", PROSE[:200]]
    with Engine(base, max_num_batched_tokens=50) as engine:
        assert engine.tasks == {"embed"}
        for name in (None, "query"):
            expected = oracle.encode(texts, prompt_name=name, convert_to_tensor=True)
            vectors = engine.embed(texts, prompt_name=name)
            torch.testing.assert_close(vectors, expected, atol=2e-5, rtol=0)
        cut = engine.embed(texts, prompt_name="query", dimensions=20)
        torch.testing.assert_close(cut, torch.nn.functional.normalize(vectors[:, :20]))
        with pytest.raises(RequestError, match=r"no prompt named 'qeury'.*'query'"):
            engine.embed(texts, prompt_name="qeury")
        engine.save_sharded_state(tmp_path / "saved")
        engine.load(tmp_path / "saved")
        assert torch.equal(engine.embed(texts, prompt_name="query"), vectors)


def test_a_family_that_only_generates_says_so(tmp_path):
    write_recipe(make_checkpoint(tmp_path, "gpt2"), {})
    with pytest.raises(UnsupportedError, match=r"an embedding model.*only to generate"):
        Engine(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        *((family, {}, {}) for family in ("bert", "xlm-roberta", "mpnet", "modernbert")),
        ("modernbert", {"classifier_pooling": "mean", **BIASES}, {}),
        ("bert", {"problem_type": "multi_label_classification"}, {}),
        ("qwen3", {"pad_token_id": INPUTS[2][-1]}, {}),
        ("gemma2", {}, {}),
        ("gemma3_text", {}, {}),
        *(
            slow(family, {"classifier_pooling": "mean"}, {kind: 2})
            for family in ("bert", "mpnet", "modernbert")
            for kind in ("tensor_parallel_size", "pipeline_parallel_size")
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_tiny_classifiers_match_transformers(tmp_path, family, changes, settings):
    labels = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
    folder = make_checkpoint(tmp_path / "model", family, kind=CLASSIFIER, **labels, **changes)
    model, inputs = getattr(transformers, CLASSIFIER).from_pretrained(folder), INPUTS[:-1]
    with torch.no_grad():
        logits = torch.cat([model(torch.tensor([ids])).logits for ids in inputs])
    expected = logits.sigmoid() if "problem_type" in changes else logits.softmax(dim=-1)
    with Engine(folder, **settings) as engine:
        assert engine.tasks == {"classify"}
        results = engine.classify(inputs)
        with pytest.raises(RequestError, match="cannot score"):
            engine.score("a", ["b"])
        engine.save_sharded_state(tmp_path / "saved")
        engine.load(tmp_path / "saved")
        assert engine.classify(inputs) == results
    torch.testing.assert_close(torch.tensor([x.logits for x in results]), logits, atol=1e-4, rtol=0)
    found = torch.tensor([list(x.probabilities.values()) for x in results])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert [x.label for x in results] == [labels["id2label"][n] for n in logits.argmax(1).tolist()]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"plugins": [ReferenceDevice()]},
        slow({"tensor_parallel_size": 2}),
        slow({"pipeline_parallel_size": 2}),
    ],
    ids=lambda value: str(value)[:14],
)
def test_a_pairs_second_text_has_its_own_token_type(settings):
    pair = "What is a bedplate?", "The base of a machine. [PAD]"
    inputs = transformers.AutoTokenizer.from_pretrained(RERANKER)(*([x] for x in pair))
    model = getattr(transformers, CLASSIFIER).from_pretrained(RERANKER)
    with torch.no_grad():
        expected = model(**inputs.convert_to_tensors("pt")).logits[0].tolist()
    with Engine(RERANKER, **settings) as engine:
        assert engine.score(*pair) == pytest.approx(expected, abs=1e-4)


def test_token_types_need_no_second_table_of_words(reranker):
    model = getattr(transformers, CLASSIFIER).from_pretrained(RERANKER)
    (weights,) = (item for item in reranker.memory().items if item.name == "weights")
    assert weights.size_bytes < 1.1 * sum(each.nbytes for each in model.parameters())


def test_a_reranker_without_a_stated_activation_scores_by_the_sigmoid(tmp_path):
    make_checkpoint(tmp_path, "bert", kind=CLASSIFIER, num_labels=1)
    with Engine(tmp_path) as engine:
        (result,) = engine.classify("b", query="a")
        assert engine.score("a", "b") == pytest.approx(
            torch.tensor(result.logits).sigmoid().tolist()
        )
        edit_config(tmp_path, sentence_transformers={"activation_fn": "torch.nn.Identity"})
        engine.load(tmp_path)
        assert engine.score("a", "b") == result.logits


@pytest.fixture(scope="module")
def reranker():
    with Engine(RERANKER) as engine:
        yield engine


def test_the_real_reranker_matches_sentence_transformers(reranker):
    from sentence_transformers import CrossEncoder

    oracle, texts = CrossEncoder(RERANKER, device="cpu"), [*TEXTS[:1], *TEXTS[2:], PROSE]
    for query in ("What is a bedplate?", PROSE[300:2500]):
        expected = oracle.predict([(query, text) for text in texts]).tolist()
        assert reranker.score(query, texts, truncate=True) == pytest.approx(expected, abs=1e-3)
    with pytest.raises(ContextLengthError, match="index 1"):
        reranker.score("a", ["b", PROSE])


@pytest.mark.parametrize(
    "model", [RERANKER, slow("FacebookAI/roberta-base"), slow("FacebookAI/xlm-roberta-base")]
)
def test_pairs_are_joined_and_cut_as_transformers_does_it(tmp_path, model):
    theirs, random = transformers.AutoTokenizer.from_pretrained(model), Random(0)
    theirs.save_pretrained(tmp_path)
    ours = Tokenizer(load_tokenizer(tmp_path))
    for _ in range(200):
        first, second = ("a " * random.randint(1, 12), "b " * random.randint(1, 12))
        limit = random.randint(6, 20)
        expected = theirs(
            first, second, truncation=True, max_length=limit, return_token_type_ids=True
        )
        pair, _ = ours.encode_pair(first, second, limit)
        assert (pair.ids, pair.type_ids) == (expected["input_ids"], expected["token_type_ids"])


@pytest.mark.parametrize(
    ("query", "texts"), [(None, "a"), (7, "a"), ("a", []), ("a", [[5]]), ("\ud800", "a")]
)
def test_bad_pairs(reranker, query, texts):
    with pytest.raises(RequestError):
        reranker.score(query, texts)


@pytest.fixture(scope="module")
def saved_reranker(tmp_path_factory):
    """The real reranker as sentence-transformers saves it, with a default prompt."""
    from sentence_transformers import CrossEncoder

    folder, prompts = tmp_path_factory.mktemp("saved"), {"query": "Find: "}
    CrossEncoder(RERANKER, device="cpu", prompts=prompts, default_prompt_name="query").save(
        str(folder)
    )
    return folder


def test_a_rerankers_default_prompt_goes_before_the_query(saved_reranker):
    from sentence_transformers import CrossEncoder

    oracle = CrossEncoder(str(saved_reranker), device="cpu")
    expected = oracle.predict([("A cat", text) for text in TEXTS[2:4]]).tolist()
    with Engine(saved_reranker) as engine:
        assert engine.score("A cat", TEXTS[2:4]) == pytest.approx(expected, abs=1e-3)
        assert engine.classify("A cat") == engine.classify(engine.tokenize("Find: A cat"))


def test_a_reranker_with_another_activation_is_refused(tmp_path):
    make_checkpoint(tmp_path, "bert", kind=CLASSIFIER, num_labels=1)
    (tmp_path / GENERAL).write_text('{"activation_fn": "torch.nn.modules.activation.Tanh"}')
    with pytest.raises(UnsupportedError, match=rf"{GENERAL} asks for activation_fn=.*Tanh"):
        Engine(tmp_path)


@pytest.mark.parametrize("kind", ["AutoModel", CLASSIFIER])
@pytest.mark.parametrize("section", ["text", "common"])
def test_a_saved_max_length_is_the_context(tmp_path, kind, section):
    write_recipe(make_checkpoint(tmp_path, "bert", kind=kind), {})
    stated = {"max_seq_length": 30, "processing_kwargs": {section: {"max_length": 20}}}
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps(stated))
    with Engine(tmp_path) as engine:
        assert engine.plan.max_model_len == 20


@pytest.mark.parametrize("kind", ["AutoModel", CLASSIFIER])
@pytest.mark.parametrize(
    ("stated", "culprit"),
    [
        ({"modality_config": {"text": {}, "message": {"format": "flat"}}}, "chat template"),
        ({"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
    ],
    ids=["messages", "special tokens"],
)
def test_another_way_to_prepare_texts_is_refused(tmp_path, kind, stated, culprit):
    write_recipe(make_checkpoint(tmp_path, "bert", kind=kind), {})
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps(stated))
    with pytest.raises(UnsupportedError, match=rf"sentence_bert_config\.json.*{culprit}"):
        Engine(tmp_path)


def test_a_default_prompt_that_is_not_listed_is_named(tmp_path):
    write_recipe(make_checkpoint(tmp_path, "bert"), {})
    (tmp_path / GENERAL).write_text('{"prompts": {"query": "Q"}, "default_prompt_name": "query "}')
    with pytest.raises(ModelError, match=r'default_prompt_name="query " must be .*\'query\''):
        Engine(tmp_path)


def test_dimensions_may_be_a_numpy_integer(tmp_path):
    with Engine(make_checkpoint(tmp_path, "bert")) as engine:
        assert engine.embed([[5]], dimensions=np.int64(8)).shape == (1, 8)


@pytest.mark.parametrize("query", ["a " * 600, "\ud800"], ids=["long", "surrogate"])
def test_a_bad_query_is_not_blamed_on_a_text(reranker, query):
    with pytest.raises(RequestError) as caught:
        reranker.score(query, ["a", "b"])
    assert caught.value.param == "query"
    assert "index" not in str(caught.value)


def test_the_async_engine(reranker):
    async def score():
        async with await AsyncEngine.start(RERANKER) as engine:
            return await engine.score("a", TEXTS[:3])

    assert asyncio.run(score()) == reranker.score("a", TEXTS[:3])
