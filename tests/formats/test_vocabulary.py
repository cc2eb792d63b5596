"""GGUF's tokenizers give llama.cpp's token ids, and damaged ones are refused."""

import json
import os
import random
import re
import subprocess
from functools import cache
from pathlib import Path

import gguf
import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from bedplate.builtin.tokenizer.loading import load_tokenizer
from bedplate.engine.tokenizer import Detokenizer, Tokenizer
from bedplate.plugin import ModelError, UnsupportedError
from bedplate_formats.gguf.header import read_header
from bedplate_formats.gguf.pre_tokenizers import PRE_TOKENIZERS
from bedplate_formats.gguf.vocabulary import end_token_ids, tokenizer_files
from benchmarks.peers import llama_cpp
from support.published import llama_cpp_folder, locked

PATH = Path("model.gguf")
PREFIX = "tokenizer.ggml."
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
BYTE_LETTERS = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
WITH_ANSWERS = (
    *("bert-bge", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2"),
    *("llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
)
MODEL_TYPES = (
    *("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "gpt2", "granitemoehybrid"),
    *("deepseek_v2", "deepseek_v3", "bert", "xlm-roberta"),
)
PLAIN = (
    *(" ", " ", " ", "  ", "     ", " " * 19, "\n", "\n\n", "\r\n", "\r", "\t"),
    *("the", "Hello", "WORLD", "camelCase", "HTTPServer", "a", "I", "x_y", "über", "École", "ÿ"),
    *("'s", "'T", "'re", "'LL", "'Ve", "'d", "'", "1", "23", "456", "78901", "3.14", "²", "٣٤"),
    *'!"#$%&()*+,-./:;<=>?@[\\]^_`{|}~',
    *("...", "===", "//", "«", "…", "—", "€", "©", "。", "、", "\uff0c", "\uff01", "“", "।"),
    *("中文", "日本語", "カタカナ", "Привет", "мИр", "Ελλάς", "مرحبا", "😀", "🦙", "𠀀", "\uff21"),
)
# The encoders' normalisers differ from llama.cpp's on these, as docs/gguf-tokenizers.md says.
AWKWARD = (
    *("\u00a0", "\u3000", "\u2003", "\u2028", "\x85", "\x0b", "\x1c", "\x01", "\u200b", "\u200d"),
    *("e\u0301", "\u0301", "\ufe0f", "한국어", "हिन्दी", "ไทยน้ำ", "İ", "ǅ", "\u017f", "▁", "\ufffd"),
    "\x0c",
)
PEER = """
import json, sys
import llama_cpp as library
from llama_cpp._internals import LlamaModel

options = library.llama_model_default_params()
options.vocab_only = True
path, texts = json.load(sys.stdin)
model = LlamaModel(path_model=path, params=options, verbose=False)
ends = [id_ for id_ in range(model.n_vocab()) if library.llama_vocab_is_eog(model.vocab, id_)]
json.dump([ends, [model.tokenize(text.encode(), True, True) for text in texts]], sys.stdout)
"""


def published(name, suffix=""):
    return llama_cpp_folder() / f"models/ggml-vocab-{name}.gguf{suffix}"


def published_metadata(name):
    return read_header(published(name)).metadata


def published_texts(name="qwen35"):
    separator = "\n__ggml_vocab_test__\n"
    return published(name, ".inp").read_bytes().decode().removesuffix(separator).split(separator)


def random_texts(parts, count=600):
    rng = random.Random(0)
    return ["".join(rng.choices(parts, k=rng.randint(1, 14))) for _ in range(count)]


def load(folder, metadata, model_type=None):
    files = tokenizer_files(metadata, PATH)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text(files[name], encoding="utf-8")
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return Tokenizer(load_tokenizer(folder))


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=True)


def stream(tokenizer, token_ids):
    detokenizer = Detokenizer(tokenizer, [], skip_special_tokens=False)
    return "".join(map(detokenizer.push, token_ids)) + detokenizer.flush()


def keyed(**values):
    return {PREFIX + key: value for key, value in values.items()}


def tiny(model="gpt2", extra=None, /, **changes):
    """Return a small tokenizer's metadata. `extra` has the types of further tokens."""
    kinds = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL}
    letters = BYTE_LETTERS if model == "gpt2" else ["a", "b", "▁", "▁a", "<", "s", ">"]
    kinds |= dict.fromkeys([*letters, "ab"], NORMAL) | (extra or {})
    values = {
        "model": model,
        "pre": "gpt-2",
        "tokens": list(kinds),
        "token_type": list(kinds.values()),
        "scores": [-1.0 if kind == NORMAL else 0.0 for kind in kinds.values()],
        "merges": ["a b"],
        "unknown_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "seperator_token_id": 2,
    }
    return keyed(**{key: value for key, value in (values | changes).items() if value is not None})


def id_of(metadata, text):
    return metadata[f"{PREFIX}tokens"].index(text)


@cache
def charsmap():
    return published_metadata("nomic-bert-moe")[f"{PREFIX}precompiled_charsmap"]


@pytest.mark.parametrize("name", WITH_ANSWERS)
def test_ids_are_the_published_ones_and_decode_to_the_text(tmp_path, name):
    tokenizer = load(tmp_path, published_metadata(name))
    lines = published(name, ".out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(published_texts(name), lines, strict=True):
        token_ids = tokenizer.encode(text, add_special_tokens=False)
        assert token_ids == list(map(int, line.split())), text
        if name != "bert-bge":  # It loses case and spacing.
            assert tokenizer.decode(token_ids) == stream(tokenizer, token_ids) == text


@pytest.mark.parametrize("model", ["gpt2", "llama", "gemma4", "bert", "t5"])
def test_the_core_changes_no_rule_for_any_model_type(tmp_path, model):
    metadata = tiny(model, {"<|endoftext|>": CONTROL})
    written = tokenizers.Tokenizer.from_str(tokenizer_files(metadata, PATH)["tokenizer.json"])
    named = {"bos": "<s>", "cls": "<s>", "eos": "</s>", "sep": "</s>", "unk": "<unk>"}
    named |= {"pad": "<unk>"} if model in ("bert", "t5") else {}
    for model_type in (None, *MODEL_TYPES):
        loaded = load(tmp_path, metadata, model_type).loaded
        assert loaded.backend.to_str() == written.to_str(), model_type
        assert loaded.named_tokens == {f"{role}_token": text for role, text in named.items()}


@pytest.mark.parametrize(
    ("model", "changes", "expected"),
    [
        ("gpt2", {}, []),
        ("gpt2", {"pre": "llama-bpe"}, [1]),
        ("gpt2", {"pre": "llama-bpe", "add_bos_token": False, "add_eos_token": True}, [2]),
        ("llama", {}, [1]),
        ("gemma4", {"add_bos_token": False}, [1]),
        ("bert", {}, [1, 2]),
        ("t5", {}, [2]),
        ("t5", {"add_bos_token": True}, [1, 2]),
    ],
)
def test_each_model_frames_a_text_by_its_own_default(tmp_path, model, changes, expected):
    assert encode(load(tmp_path, tiny(model, **changes)), "") == expected


def test_token_types_decide_what_is_matched_and_what_is_shown(tmp_path):
    extra = {"<c>": CONTROL, "<think>": USER_DEFINED, "ü": USER_DEFINED, "[PAD9]": UNUSED}
    metadata = tiny("gpt2", extra)
    tokenizer = load(tmp_path, metadata)
    token_ids = [id_of(metadata, text) for text in extra]
    assert encode(tokenizer, "<c><think>ü") == token_ids[:3]
    assert tokenizer.decode(token_ids, skip_special_tokens=True) == "<think>ü"
    assert stream(tokenizer, token_ids) == "<c><think>ü"


def test_an_ordinary_token_that_is_named_bos_stays_ordinary(tmp_path):
    tokenizer = load(tmp_path, tiny(bos_token_id=id_of(tiny(), ",")))
    assert tokenizer.decode(encode(tokenizer, "a,b"), skip_special_tokens=True) == "a,b"


def test_a_repeated_merge_keeps_its_first_rank(tmp_path):
    metadata = tiny("gpt2", {"bc": NORMAL}, merges=["a b", "b c", "a b"])
    assert encode(load(tmp_path, metadata), "abc") == [id_of(metadata, it) for it in ("ab", "c")]


def test_a_merge_that_looks_like_a_files_heading_counts(tmp_path):
    words = ["#versions"[:size] for size in range(2, 10)]
    merges = [f"{word[:-1]} {word[-1]}" for word in words]
    metadata = tiny("gpt2", dict.fromkeys(words, NORMAL), pre="qwen2", merges=merges)
    assert encode(load(tmp_path, metadata), "#versions") == [id_of(metadata, "#versions")]


def test_unigram_with_no_key_for_its_unknown_token_goes_by_type(tmp_path):
    assert encode(load(tmp_path, tiny("t5", unknown_token_id=None)), "🦙") == [0, 2]


def test_normalised_text_does_not_become_a_control_token(tmp_path):
    metadata = tiny("t5", precompiled_charsmap=charsmap(), add_eos_token=False)
    assert encode(load(tmp_path, metadata), "\uff1cs\uff1e") == [id_of(metadata, c) for c in "<s>"]


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        ("<|im_end|> <|im_start|> <|fim_pad|> <|fim_prefix|>", "</s> <|im_end|> <|fim_pad|>"),
        ("<|end|> <|return|>", "</s> <|end|> <|return|>"),
        ("<|end|> <|return|> <|call|>", "</s> <|return|> <|call|>"),
        ("<|end|> <|flush|> <|calls|>", "</s> <|flush|> <|calls|>"),
        ("<turn|> <|tool_response>", "<turn|> <|tool_response>"),
    ],
)
def test_end_tokens_are_found_by_spelling(spellings, expected):
    metadata = tiny("gpt2", dict.fromkeys(spellings.split(), NORMAL))
    assert end_token_ids(metadata, PATH) == [id_of(metadata, it) for it in expected.split()]


def test_end_tokens_are_found_by_key_and_never_guessed():
    assert end_token_ids(tiny(eot_token_id=7, eom_token_id=5, eos_token_id=9), PATH) == [2, 5, 7, 9]
    assert end_token_ids(tiny(eos_token_id=None, eot_token_id=2**32 - 1), PATH) == [2]


@pytest.mark.parametrize("metadata", [{}, keyed(model="none"), keyed(model="no_vocab")])
def test_a_file_may_have_no_tokenizer(metadata):
    assert tokenizer_files(metadata, PATH) == {}
    assert end_token_ids(metadata, PATH) == []


def test_only_plain_names_of_chat_templates_become_files():
    names = ("", ".tool_use", ".../up", "./root", ".a/b", ".", ".a\n", "." + "n" * 300, "s")
    files = tokenizer_files(tiny() | {f"tokenizer.chat_template{n}": f"<{n}>" for n in names}, PATH)
    assert {name: text for name, text in files.items() if not name.endswith(".json")} == {
        "chat_template.jinja": "<>",
        "additional_chat_templates/tool_use.jinja": "<.tool_use>",
    }


@pytest.mark.parametrize(
    ("metadata", "culprit"),
    [
        (tiny(pre="next-year"), "'next-year'"),
        (tiny(pre="default"), "'default'"),
        (tiny(pre=None), "no tokenizer.ggml.pre"),
        (tiny("rwkv"), "'rwkv'"),
        (tiny() | {f"{PREFIX}metaspace.prepend_scheme": "first"}, "prepend_scheme"),
    ],
)
def test_unknown_rules_are_refused(metadata, culprit):
    with pytest.raises(UnsupportedError, match=f"model.gguf.*{culprit}.*original checkpoint"):
        tokenizer_files(metadata, PATH)


@pytest.mark.parametrize(
    ("metadata", "culprit"),
    [
        (tiny(tokens=["a", "b", "a"]), "'a' twice"),
        (tiny(token_type=[1]), "token_type has 1 values"),
        (tiny(merges=["b a"]), "merges has 'b a'"),
        (tiny(merges=["ab"]), "merges has 'ab'"),
        (tiny(merges=None), "merges is missing"),
        (tiny(bos_token_id=999, add_bos_token=True), "bos_token_id"),
        (tiny("gpt2", {"a" * 5000: NORMAL}), "characters in one token"),
        (tiny("llama", {"a" * size: NORMAL for size in range(2, 999)}), "long tokens"),
        (tiny("t5", {chr(0x4E00 + n) * 4000: NORMAL for n in range(400)}), "bytes"),
        (tiny("gpt2", {f"{n:4000}": CONTROL for n in range(600)}), "adds 603 tokens"),
        (tiny("t5", scores=[float("nan")] * 11), "scores"),
        (tiny("t5", precompiled_charsmap=[4, 0, 0, 0, 1, 2, 3, 4, 0]), "charsmap"),
        (tiny("bert", {"▁<s>": NORMAL}), "two spellings of '<s>'"),
        (tiny() | {"tokenizer.chat_template": 1}, "chat_template"),
        (tiny() | {f"tokenizer.chat_template.t{n}": "x" for n in range(99)}, "99 chat templates"),
    ],
)
def test_damage_is_named(metadata, culprit):
    with pytest.raises(ModelError, match=f"model.gguf.*{re.escape(culprit)}.*Download it again"):
        tokenizer_files(metadata, PATH)


def works_or_is_refused(folder, metadata, text):
    """Return whether the tokenizer was accepted. Any failure after that is the test's."""
    try:
        end_token_ids(metadata, PATH)
        if not tokenizer_files(metadata, PATH):
            return False
    except (ModelError, UnsupportedError):
        return False
    tokenizer = load(folder, metadata)
    stream(tokenizer, encode(tokenizer, text))
    return True


@pytest.mark.parametrize("model", ["gpt2", "llama", "gemma4", "bert", "t5"])
def test_a_mutated_tokenizer_works_or_is_refused(tmp_path, model):
    rng = random.Random(0)
    odd = (0, 3, 4, 5, -1, 2**64 - 1, 1e308, float("nan"), True, "", " ", "▁", "a", "\0", "é", [])
    flags = keyed(add_bos_token=True, add_space_prefix=True, remove_extra_whitespaces=True)
    outcomes = set()
    for _ in range(250):
        metadata = tiny(model) | flags | {"general.name": "Phi-3"}
        for key in rng.sample(sorted(metadata), 2):
            if isinstance(values := metadata[key], list) and rng.random() < 0.8:
                values[rng.randrange(min(len(values), 11))] = rng.choice(odd)
            elif rng.random() < 0.5:
                del metadata[key]
            else:
                metadata[key] = rng.choice(odd)
        outcomes.add(works_or_is_refused(tmp_path, metadata, " ab <s> é\0  a\n🦙</s> "))
    assert outcomes == {True, False}


def test_a_mutated_charsmap_works_or_is_refused(tmp_path):
    rng = random.Random(0)
    text = " ".join(map(chr, [*range(1, 0x3400), *range(0xF900, 0x10000)]))
    outcomes = set()
    for _ in range(30):
        table = list(charsmap())
        for _ in range(3):
            table[rng.randrange(rng.choice((2000, len(table))))] = rng.randrange(256)
        outcomes.add(works_or_is_refused(tmp_path, tiny("t5", precompiled_charsmap=table), text))
    assert outcomes == {True, False}


def write_gguf(path, metadata):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        if key.endswith("_id"):
            writer.add_uint32(key, value)
        elif key.endswith("charsmap"):
            writer.add_precompiled_charsmap(bytes(value))
        elif isinstance(value, list):
            writer.add_array(key, value)
        elif key.startswith(PREFIX) and isinstance(value, str | bool):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def assert_agrees_with_the_library(folder, path, texts):
    answer = subprocess.run(
        [locked(llama_cpp.python), "-c", PEER],
        input=json.dumps([str(path), texts]),
        env=os.environ | locked(llama_cpp.library),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    ends, expected = json.loads(answer.stdout)
    metadata = read_header(path).metadata
    tokenizer = load(folder, metadata)
    pairs = zip(texts, expected, strict=True)
    assert sorted((text for text, ids in pairs if encode(tokenizer, text) != ids), key=len) == []
    assert end_token_ids(metadata, path) == ends


@pytest.mark.slow
@pytest.mark.parametrize("name", [*WITH_ANSWERS, "baichuan", "nomic-bert-moe"])
def test_published_vocabularies_agree_with_the_library(tmp_path, name):
    metadata = published_metadata(name)
    pairs = zip(metadata[f"{PREFIX}tokens"], metadata[f"{PREFIX}token_type"], strict=True)
    added = [text for text, kind in pairs if kind in (UNKNOWN, CONTROL, USER_DEFINED)]
    marked = [*added[:10], *added[-3:], "</s>", "<mask>"]
    is_encoder = metadata[f"{PREFIX}model"] in ("bert", "t5")
    texts = [
        *published_texts("gpt-2"),
        *random_texts([*PLAIN, *marked]),
        *([] if is_encoder else random_texts([*PLAIN, *AWKWARD])),
        *(f"a{letter * size}b" for letter in " \n\t=" for size in range(70)),
    ]
    assert_agrees_with_the_library(tmp_path, published(name), texts)


@pytest.mark.slow
@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_agrees_with_the_library(tmp_path, name):
    texts = [*published_texts("gpt-2"), *published_texts(), *random_texts([*PLAIN, *AWKWARD])]
    # A trained vocabulary hides most wrong splits, since it has no merges across its own. This one
    # merges any two bytes that meet, and has one word that no merge makes.
    spell = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [word for text in texts for word, _ in spell.pre_tokenize_str(text)]
    pairs = sorted({word[at : at + 2] for word in words for at in range(len(word) - 1)})
    random.Random(0).shuffle(pairs)
    extra = dict.fromkeys([*pairs, "the"], NORMAL)
    metadata = tiny("gpt2", extra, pre=name, merges=[" ".join(pair) for pair in pairs])
    assert_agrees_with_the_library(tmp_path, write_gguf(tmp_path / PATH, metadata), texts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama-spm", keyed(add_space_prefix=False, add_eos_token=True)),
        ("bert-bge", {f"{PREFIX}normalizer.lowercase": False}),
        ("nomic-bert-moe", keyed(remove_extra_whitespaces=False, add_space_prefix=False)),
    ],
)
def test_settings_agree_with_the_library(tmp_path, name, changes):
    path = write_gguf(tmp_path / PATH, published_metadata(name) | changes)
    # The tokenizers library normalises CR LF to one space, and SentencePiece to two.
    parts = [part for part in PLAIN if name != "nomic-bert-moe" or "\r" not in part]
    assert_agrees_with_the_library(tmp_path, path, random_texts([*parts, "</s>"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "original"),
    [("gpt-2", "openai-community/gpt2"), ("bert-bge", "sentence-transformers/all-MiniLM-L6-v2")],
)
def test_ids_are_the_original_tokenizers(tmp_path, name, original):
    expected = tokenizers.Tokenizer.from_file(hf_hub_download(original, "tokenizer.json"))
    expected.no_padding()
    expected.no_truncation()
    tokenizer = load(tmp_path, published_metadata(name))
    for text in (*published_texts(), *random_texts([*PLAIN, *AWKWARD])):
        token_ids = expected.encode(text).ids
        assert encode(tokenizer, text) == token_ids, text
        assert tokenizer.decode(token_ids) == expected.decode(token_ids, skip_special_tokens=False)
