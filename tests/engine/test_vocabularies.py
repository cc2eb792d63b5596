"""Each kind of vocabulary, file and setting gives transformers' ids and text."""

import json
import shutil
import struct
from pathlib import Path
from random import Random

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from bedplate import ModelError, UnsupportedError
from support.text import load_tokenizer

WORDS = [" ", "  ", "\n", "\t", "Hi", "hello", " world", "É", "naïve", "e\u0301", "東京", "🦉", "1"]
WORDS += ["2024", " .", ",", " n't", " 's", "ΟΔΟΣ", "İ", "ﬁ", "\u00a0", "\u200b", "\x00", "##", "▁"]
WORDS += ["<s>", "</s>", "<mask>", "<pad>", "[SEP]", "[MASK]", "<|endoftext|>", "<new>"]
_random = Random(0)
CORPUS = ["", *("".join(_random.choices(WORDS, k=_random.randint(1, 6))) for _ in range(300))]

GPT2, ROBERTA = "openai-community/gpt2", "FacebookAI/roberta-base"
CASED, E5 = "google-bert/bert-base-cased", "intfloat/e5-small-v2"
T5, XLM = "google-t5/t5-small", "FacebookAI/xlm-roberta-base"
WHOLE, PAIR = ["tokenizer.json"], ["vocab.json", "merges.txt"]
DECLARED = {
    "50256": {"content": "<|endoftext|>", "lstrip": True, "special": True},
    "50257": {"content": "<new>", "special": False},
}


def edit_json(path, changes):
    before = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(before | changes))


def download(folder, name, files, config=None):
    folder.mkdir(exist_ok=True)
    for file in ("config.json", "tokenizer_config.json", *files):
        shutil.copyfile(hf_hub_download(name, file), folder / file)
    edit_json(folder / "tokenizer_config.json", config or {})
    return folder


def assert_agrees(folder, oracle_folder=None):
    assert load_tokenizer(folder).loaded is not None
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(oracle_folder or folder)
    for text in CORPUS:
        token_ids = theirs.encode(text)
        assert ours.encode(text, add_special_tokens=True) == token_ids, text
        for skip in (True, False):
            expected = theirs.decode(token_ids, skip_special_tokens=skip)
            assert ours.decode(token_ids, skip_special_tokens=skip) == expected
    assert ours.loaded.named_tokens == theirs.special_tokens_map


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "files", "config"),
    [
        (GPT2, WHOLE, {"add_prefix_space": True, "add_bos_token": True}),
        (GPT2, WHOLE, {"added_tokens_decoder": DECLARED, "clean_up_tokenization_spaces": True}),
        (GPT2, PAIR, {"add_bos_token": True, "additional_special_tokens": ["<new>"]}),
        (
            GPT2,
            WHOLE,
            {"additional_special_tokens": ["<new>"], "extra_special_tokens": {"x_token": "<x>"}},
        ),
        (GPT2, PAIR, {"tokenizer_class": "Qwen2Tokenizer"}),
        (ROBERTA, PAIR, {}),
        slow(ROBERTA, WHOLE, {"add_prefix_space": True}),
        (CASED, WHOLE, {"do_lower_case": True, "strip_accents": False}),
        (CASED, WHOLE, {"tokenize_chinese_chars": False, "split_special_tokens": True}),
        (CASED, ["vocab.txt"], {}),
        (E5, WHOLE, {}),
        (T5, WHOLE, {}),
        slow(XLM, WHOLE, {}),
        slow(XLM, WHOLE, {"add_prefix_space": False}),
        slow("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", WHOLE, {}),
    ],
)
def test_a_published_vocabulary(tmp_path, name, files, config):
    assert_agrees(download(tmp_path, name, files, config))


def test_added_tokens_in_their_older_file(tmp_path):
    download(tmp_path, CASED, ["vocab.txt"])
    edit_json(tmp_path / "added_tokens.json", {"<new>": 28996, "<pad>": 28997})
    edit_json(tmp_path / "special_tokens_map.json", {"pad_token": "<pad>"})
    assert_agrees(tmp_path)


def test_a_vocabulary_saved_on_windows(tmp_path):
    clean = download(tmp_path / "clean", CASED, ["vocab.txt"])
    path = shutil.copytree(clean, tmp_path / "windows") / "vocab.txt"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_agrees(path.parent, clean)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("config", [{}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
def test_llamas_settings(llama2_folder, tmp_path, model_type, config):
    folder = shutil.copytree(llama2_folder, tmp_path / "copy")
    edit_json(folder / "config.json", {"model_type": model_type})
    edit_json(folder / "tokenizer_config.json", config)
    assert_agrees(folder)


def field(number, data):
    """One field of a protobuf message, of fewer than 128 bytes."""
    return bytes([number << 3 | 2, len(data)]) + data


def test_a_sentencepiece_model_equals_its_conversion(llama2_folder, tmp_path):
    folder = shutil.copytree(llama2_folder, tmp_path / "copy")
    vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    proto = field(2, b"\x18\x02") + field(3, b"\x20\x00")  # BPE, which keeps runs of spaces
    for text, id_ in vocab.items():
        kind = 2 if id_ == 0 else 3 if id_ < 3 else 6 if id_ < 259 else 1
        score = b"\x15" + struct.pack("<f", -id_)
        proto += field(1, field(1, text.encode()) + score + bytes([0x18, kind]))
    (folder / "tokenizer.model").write_bytes(proto)
    edit_json(folder / "tokenizer_config.json", {"add_bos_token": True})
    assert_agrees(folder, llama2_folder)


@pytest.mark.slow
def test_a_published_sentencepiece_model_equals_its_conversion(tmp_path):
    folder = download(tmp_path / "proto", XLM, ["sentencepiece.bpe.model"])
    assert_agrees(folder, download(tmp_path / "whole", XLM, WHOLE))


def test_a_vocabulary_whose_rules_are_unknown_is_refused(tmp_path):
    download(tmp_path, CASED, ["vocab.txt"], {"tokenizer_class": "BertJapaneseTokenizer"})
    with pytest.raises(UnsupportedError, match=r"BertJapaneseTokenizer.*save_pretrained"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("side", ["right", "left"])
def test_truncation_to_any_length(tmp_path, side):
    download(tmp_path, CASED, WHOLE, {"truncation_side": side})
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    prose = (Path(__file__).parents[1] / "support/prose.txt").read_text()
    for text in (prose * 4, "see " + "Q" * 70_000 + " this", " " * 70_000 + "a b c", "a b", ""):
        for limit in (2, 3, 4, 300):
            expected = theirs.encode(text, truncation=True, max_length=limit)
            is_cut = len(theirs.encode(text)) > limit
            assert ours.encode_truncated(text, limit) == (expected, is_cut)
        assert ours.encode_truncated(text, 1) == ([theirs.cls_token_id], True)


@pytest.mark.parametrize("declared", [[1], {"a": {}}, {"1": "x"}], ids=str)
def test_malformed_added_tokens_are_named(tiny, tmp_path, declared):
    folder = shutil.copytree(tiny, tmp_path / "copy")
    edit_json(folder / "tokenizer_config.json", {"added_tokens_decoder": declared})
    with pytest.raises(ModelError, match=r"tokenizer_config\.json are malformed"):
        load_tokenizer(folder)


def test_a_setting_that_does_not_apply_is_not_checked(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "copy")
    edit_json(folder / "tokenizer_config.json", {"clean_up_tokenization_spaces": "true"})
    assert_agrees(folder)


def test_the_family_decides_whether_the_class_rewrites_the_rules(llama2_folder, tmp_path):
    folder = shutil.copytree(llama2_folder, tmp_path / "copy")
    edit_json(folder / "tokenizer_config.json", {"legacy": False})
    as_it_is = ("TokenizersBackend", "MistralCommonBackend")
    kinds = [
        x for x in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if TOKENIZER_MAPPING_NAMES.get(x) in as_it_is
    ]
    for model_type in [*kinds, "mistral3", "modernbert", "llama", "smollm3", "lfm2", "gpt_oss"]:
        edit_json(folder / "config.json", {"model_type": model_type})
        expected = AutoTokenizer.from_pretrained(folder).encode("</s>hi")
        found = load_tokenizer(folder).encode("</s>hi", add_special_tokens=True)
        assert found == expected, model_type
