import asyncio
import json
import os

import pytest
import torch
import transformers

from bedplate import AsyncEngine, Engine, ModelError, RequestError, UnsupportedError
from bedplate_cpu import _native
from models.harness import TOKEN_IDS, edit_tensors
from support import kernels
from support.checkpoints import make_checkpoint
from support.oracle import PROSE
from support.reference_device import ReferenceDevice
from support.simulated import bedplate

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "Hi",
    "",
    " \n",
    "see " + "Q" * 70_000 + " this",
    "  Naïve café, 東京! ",
    "[SEP] twice",
    *(PROSE[:n] for n in (40, 200, 700, 1000)),
]
INPUTS = [[3 + token % 297 for token in TOKEN_IDS * 3][:n] for n in (1, 2, 17, 17, 49, 255)]


def sentence_transformer(model, **keywords):
    from sentence_transformers import SentenceTransformer  # It would slow every collection.

    return SentenceTransformer(model, device="cpu", **keywords)


@pytest.fixture(scope="module")
def engine():
    with Engine(MODEL) as engine:
        yield engine


@pytest.fixture(scope="module")
def oracle():
    return sentence_transformer(MODEL)


def test_a_real_model_matches_sentence_transformers(engine, oracle):
    ours, theirs = engine.embed(TEXTS), oracle.encode(TEXTS, convert_to_tensor=True)
    assert torch.cosine_similarity(ours, theirs).min() > 0.99999
    assert ours.norm(dim=1).tolist() == pytest.approx([1] * len(TEXTS), abs=1e-5)
    assert torch.equal(torch.cat([engine.embed(text) for text in TEXTS]), ours)


def test_long_text_is_refused_unless_truncation_is_asked_for(engine, oracle):
    assert len(engine.embedding_prompts("a " * 254)[0]) == engine.plan.max_model_len == 256
    for long in ("a " * 255, PROSE * 2000, " " * 2**20 + "a", [5] * 257):
        with pytest.raises(RequestError, match=r"index 1: .* 256 tokens.*truncated"):
            engine.embed(["fine", long])
    ours, theirs = engine.embed(PROSE, truncate=True), oracle.encode(PROSE, convert_to_tensor=True)
    assert torch.cosine_similarity(ours, theirs[None]) > 0.99999


@pytest.mark.parametrize("bad", [[], [[]], [30522], "\ud800", 7, [None]])
def test_bad_inputs(engine, bad):
    with pytest.raises(RequestError) as refusal:
        engine.embed(bad)
    assert refusal.value.param == "inputs"


def test_a_missing_value_among_texts_is_named(engine):
    with pytest.raises(RequestError, match=r"index 0: .*NoneType"):
        engine.embed([None, "a"])


def test_other_tasks_are_refused_and_no_cache_is_allocated(engine, llama):
    assert (engine.tasks, engine.plan.cache_bytes, engine.memory().cache_bytes) == ({"embed"}, 0, 0)
    for call in (engine.generate, engine.stream, engine.logits):
        with pytest.raises(RequestError, match="BertModel, cannot generate"):
            call("Hi")
    with pytest.raises(RequestError, match="cannot generate"):
        engine.chat([{"role": "user", "content": "Hi"}])
    with Engine(llama) as other, pytest.raises(RequestError, match="cannot embed"):
        other.embed("Hi")


def test_the_async_engine(engine):
    async def embed():
        async with await AsyncEngine.start(MODEL) as other:
            return await other.embed(TEXTS)

    assert torch.equal(asyncio.run(embed()), engine.embed(TEXTS))


def test_the_command(engine):
    typed, variables = "\ufeffHi\r\n\r\nNaïve café", os.environ | kernels.VARIABLES
    done = bedplate("embed", MODEL, input=typed, encoding="utf-8", env=variables)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(line["text"], line["tokens"]) for line in lines] == [("Hi", 3), ("Naïve café", 4)]
    assert [line["embedding"] for line in lines] == engine.embed(["Hi", "Naïve café"]).tolist()
    refused = bedplate("embed", MODEL, "Hi", PROSE)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert refused.stderr.startswith("Error: Text 2: ")


@pytest.mark.parametrize("level", [None, *_native.supported_levels()])
@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_tiny_encoders_match_transformers(checkpoint, family, level):
    model = transformers.AutoModel.from_pretrained(checkpoint(family))
    with torch.no_grad():
        expected = [model(torch.tensor([ids])).last_hidden_state[0].mean(0) for ids in INPUTS]
    device = {"options": {"cpu.kernels": level}} if level else {"plugins": [ReferenceDevice()]}
    with Engine(checkpoint(family), **device) as engine:
        torch.testing.assert_close(engine.embed(INPUTS), torch.stack(expected), atol=2e-5, rtol=0)


def test_an_encoder_over_several_chunks_of_keys(tmp_path):
    folder = make_checkpoint(tmp_path, "bert", max_position_embeddings=600)
    tokens = INPUTS[-1] * 2 + INPUTS[2]
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(folder)(torch.tensor([tokens]))
    with Engine(folder) as engine:
        expected = states.last_hidden_state.mean(1)
        torch.testing.assert_close(engine.embed(tokens), expected, atol=2e-5, rtol=0)


def test_a_checkpoint_with_a_head_and_tensorflows_names(tmp_path):
    def rename(tensors):
        for name in list(tensors):
            old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[f"bert.{old}"] = tensors.pop(name)
        tensors["cls.predictions.bias"] = torch.ones(300)
        tensors["classifier.bias"] = torch.ones(2)

    with Engine(make_checkpoint(tmp_path, "bert")) as engine:
        expected = engine.embed(INPUTS)
    edit_tensors(tmp_path, rename)
    with Engine(tmp_path) as engine:
        assert torch.equal(engine.embed(INPUTS), expected)


def write_recipe(folder, pooling, *more_modules):
    kinds = ["Transformer", "Pooling", *more_modules]
    modules = [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{kind}" * bool(n),
            "type": f"sentence_transformers.models.{kind}",
        }
        for n, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": False, **pooling}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.mark.parametrize(
    "modes",
    [["cls_token"], ["max_tokens", "lasttoken"], ["mean_sqrt_len_tokens", "weightedmean_tokens"]],
    ids=str,
)
def test_each_pooling_in_older_and_newer_files(tmp_path, modes):
    older = make_checkpoint(tmp_path / "older", "bert")
    tokenizer = transformers.AutoTokenizer.from_pretrained(older, pad_token="<|endoftext|>")
    tokenizer.save_pretrained(older)
    write_recipe(older, {f"pooling_mode_{mode}": True for mode in modes})
    (older / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    oracle = sentence_transformer(str(older), prompts={"ask": "query: "}, default_prompt_name="ask")
    oracle.truncate_dim = 50
    oracle.save(str(tmp_path / "newer"), create_model_card=False)
    texts = [" One\n", PROSE[:200]]
    with Engine(tmp_path / "newer") as engine:
        expected = oracle.encode(texts, convert_to_tensor=True)
        torch.testing.assert_close(engine.embed(texts, truncate=True), expected, atol=5e-5, rtol=0)
        engine.load(older)
        prefixed = [f"query: {text}" for text in texts]
        before = engine.embed(prefixed, truncate=True)
        torch.testing.assert_close(before[:, :50], expected, atol=5e-5, rtol=0)
        engine.save_sharded_state(tmp_path / "saved")
        engine.load(tmp_path / "saved")
        assert torch.equal(engine.embed(prefixed, truncate=True), before)


def test_modules_after_pooling_and_the_settings_of_text(tmp_path):
    from sentence_transformers.sentence_transformer import modules

    base = make_checkpoint(tmp_path / "base", "bert")
    settings = {"pad_token": "<|endoftext|>", "truncation_side": "left"}
    transformers.AutoTokenizer.from_pretrained(base, **settings).save_pretrained(base)
    torch.manual_seed(0)
    norm = modules.LayerNorm(24)
    norm.norm.weight.data.normal_()
    chain = [
        modules.Transformer(str(base), max_seq_length=40),
        modules.Pooling(64, ("cls", "weightedmean"), include_prompt=False),
        modules.Dense(128, 24).bfloat16().float(),
        modules.Dropout(),
        norm,
        modules.Dense(24, 16, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
    ]
    folder = tmp_path / "whole"
    prompts = {"prompts": {"ask": "Query:"}, "default_prompt_name": "ask"}
    sentence_transformer(None, modules=chain, **prompts).save(str(folder), create_model_card=False)
    edit_tensors(folder / "2_Dense", lambda it: it.update({k: it[k].bfloat16() for k in it}))
    (folder / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    texts = [" One", "ΟΔΟΣ <|IM_END|><|im_end|>", PROSE[:200]]
    expected = sentence_transformer(str(folder)).encode(texts, convert_to_tensor=True)
    with Engine(folder) as engine:
        torch.testing.assert_close(engine.embed(texts, truncate=True), expected, atol=5e-5, rtol=0)
        engine.save_sharded_state(tmp_path / "saved")
        engine.load(tmp_path / "saved")
        torch.testing.assert_close(engine.embed(texts, truncate=True), expected, atol=5e-5, rtol=0)
    (folder / "1_Pooling/config.json").write_text("{}")
    with pytest.raises(ModelError, match="2_Dense takes 128 features, but gets 64"):
        Engine(folder)
    (folder / "2_Dense/model.safetensors").unlink()
    with pytest.raises(ModelError, match=r"2_Dense.*pickled"):
        Engine(folder)


def test_a_recipe_that_is_not_implemented_or_is_damaged_is_named(tmp_path):
    write_recipe(make_checkpoint(tmp_path, "bert"), {}, "LSTM")
    with pytest.raises(UnsupportedError, match="LSTM"):
        Engine(tmp_path)
    (tmp_path / "modules.json").write_text("[1]")
    with pytest.raises(ModelError, match=r"modules\.json"):
        Engine(tmp_path)
