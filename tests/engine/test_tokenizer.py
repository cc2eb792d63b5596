import json
import shutil

import pytest
import tokenizers
from transformers import AutoTokenizer

from bedplate import ModelError
from bedplate.engine.generation_config import read_end_token_ids
from bedplate.plugin import ContextLengthError
from bedplate.plugin.experimental import encode_within
from support.text import load_tokenizer

TEXTS = [
    "Monday, Tuesday, Wednesday,",
    " hi there\n\n\tworld  ",
    "🦉 naïve 日本語 in 2024",
    "<s>hi</s> hi<|endoftext|>hi<|im_end|>\n",
]


def edit_json(path, **changes):
    before = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(before | changes))


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


def test_it_encodes_and_decodes_as_transformers_does(text_folder):
    ours, theirs = load_tokenizer(text_folder), AutoTokenizer.from_pretrained(text_folder)
    for text in TEXTS:
        for add in (True, False):
            token_ids = ours.encode(text, add_special_tokens=add)
            assert token_ids == theirs.encode(text, add_special_tokens=add)
            assert ours.decode(token_ids) == theirs.decode(token_ids)
    assert ours.loaded.named_tokens["eos_token"] == theirs.eos_token
    assert ours.loaded.named_tokens["bos_token"] == theirs.bos_token


def test_the_files_own_rules_hold_where_transformers_replaces_them(smollm_folder):
    # transformers 5 drops SmolLM2's digit splitting, and so cuts these spaces apart.
    published = tokenizers.Tokenizer.from_file(str(smollm_folder / "tokenizer.json"))
    token_ids = load_tokenizer(smollm_folder).encode("a  1", add_special_tokens=True)
    assert token_ids == published.encode("a  1").ids == [81, 256, 33]


def test_saved_truncation_and_padding_are_off(folder):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = backend.encode("hello world").ids
    backend.enable_truncation(2)
    backend.enable_padding(length=50)
    backend.save(str(folder / "tokenizer.json"))
    assert load_tokenizer(folder).encode("hello world", add_special_tokens=True) == expected


def test_tokens_that_only_the_config_declares_are_added(folder):
    declared = {"300": {"content": "<new>", "special": True, "lstrip": True, "normalized": False}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=declared, pad_token="<pad>")
    text = "a <new> b<pad>"
    token_ids = load_tokenizer(folder).encode(text, add_special_tokens=True)
    assert token_ids == AutoTokenizer.from_pretrained(folder).encode(text)
    assert {300, 301} < set(token_ids)


def test_end_tokens_are_the_union_of_every_file(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 8, 50256])
    edit_json(folder / "config.json", eos_token_id=9)
    assert read_end_token_ids(folder, load_tokenizer(folder), 300) == {2, 7, 8, 9}
    assert read_end_token_ids(folder, None, 300) == {7, 8, 9}


def test_damaged_files_are_named(folder):
    edit_json(folder / "generation_config.json", eos_token_id="</s>")
    with pytest.raises(ModelError, match=r"generation_config\.json"):
        read_end_token_ids(folder, None, 300)
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"x": 1})
    with pytest.raises(ModelError, match=r"tokenizer_config\.json"):
        load_tokenizer(folder)
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(ModelError, match=r"tokenizer\.json"):
        load_tokenizer(folder)


@pytest.mark.parametrize("num_chars", [1_000_000, 50_000_000])
def test_an_enormous_text_is_refused_after_reading_little_of_it(num_chars):
    sizes = []

    def encode(text):
        sizes.append(len(text))
        return [0] * (len(text) // 4)

    with pytest.raises(ContextLengthError, match=f"{num_chars} characters.*8192"):
        encode_within(encode, "a" * num_chars, 8192, "prompt")
    assert sum(sizes) < 200_000


def test_a_long_text_of_long_tokens_is_not_refused():
    token_ids = encode_within(lambda text: [0] * (len(text) // 100), " " * 800_000, 8192, "prompt")
    assert len(token_ids) == 8000
