"""States each of GGUF's tokenizer models in the terms of `tokenizer.json`."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bedplate_formats.gguf import charsmap
from bedplate_formats.gguf.pre_tokenizers import PRE_TOKENIZERS
from bedplate_formats.gguf.tokens import (
    ADDED_KINDS,
    NORMAL,
    PREFIX,
    UNUSED,
    USER_DEFINED,
    Tokens,
)

Json = dict[str, Any]

_SPACE = "▁"
# Finding merges costs the square of each token's length. Gemma's sum is a quarter of this.
_MOST_SQUARED_CHARACTERS = 1 << 26
# The library takes hundreds of bytes for each byte of a Unigram token. XLM-R has about half this.
_MOST_UNIGRAM_BYTES = 1 << 22
_MOST_ADDED_TOKENS = 1 << 17
_MOST_ADDED_CHARACTERS = 1 << 21
_MOST_RESPELT_TOKENS = 1 << 12
_LARGEST_SCORE = 1e39  # Beyond float32.
# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_LETTER_BY_BYTE = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(0x100 + place) for place, byte in enumerate(sorted({*range(256)} - _PRINTABLE))
}
_BYTE_LETTERS = frozenset(_LETTER_BY_BYTE.values())
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The parts of `tokenizer.json` that depend on the tokenizer's model."""

    model: Json
    normalizers: list[Json]
    pre_tokenizers: list[Json]
    decoders: list[Json]
    added_ids: list[int]
    before: list[int]
    """The ids that go before each text."""
    after: list[int]


def _byte_level_bpe(tokens: Tokens) -> Rules:
    name = tokens.value("pre", "")
    if name not in PRE_TOKENIZERS:
        raise tokens.unsupported(
            f"the unknown pre-tokenizer {name[:100]!r} in {PREFIX}pre"
            if name
            else f"a byte-level BPE tokenizer with no {PREFIX}pre"
        )
    pre = PRE_TOKENIZERS[name]
    added_ids = _added_ids(tokens)
    return Rules(
        model=_bpe(tokens, _listed_merges(tokens)) | {"ignore_merges": pre.ignores_merges},
        normalizers=[],
        pre_tokenizers=[*map(_split, pre.patterns), _BYTE_LEVEL],
        decoders=[*_respellings(tokens, added_ids), _BYTE_LEVEL],
        added_ids=added_ids,
        before=_framing(tokens, "bos", pre.adds_bos),
        after=_framing(tokens, "eos", False),
    )


def _sentencepiece_bpe(tokens: Tokens) -> Rules:
    adds_space = tokens.value("add_space_prefix", True)
    model = _bpe(tokens, _merges_from_scores(tokens)) | {"byte_fallback": True}
    if "unk" in tokens.roles:
        model |= {"unk_token": tokens.texts[tokens.roles["unk"]], "fuse_unk": True}
    return Rules(
        model=model,
        normalizers=_space_markers(adds_space),
        pre_tokenizers=[],
        decoders=_space_decoders(adds_space),
        added_ids=_added_ids(tokens),
        before=_framing(tokens, "bos", True),
        after=_framing(tokens, "eos", False),
    )


def _gemma4(tokens: Tokens) -> Rules:
    return Rules(
        model=_bpe(tokens, _listed_merges(tokens)) | {"byte_fallback": True},
        normalizers=_space_markers(adds_space=False),
        pre_tokenizers=[_split(r"\n+")],
        decoders=_space_decoders(adds_space=False),
        added_ids=_added_ids(tokens),
        before=[tokens.required_id("bos")],  # Early files wrongly ask for none.
        after=_framing(tokens, "eos", False),
    )


def _wordpiece(tokens: Tokens) -> Rules:
    # The converter marks every token but the control ones, even those that were added.
    added_ids = [id_ for id_ in _added_ids(tokens) if not tokens.texts[id_].startswith(_SPACE)]
    pieces = list(map(_wordpiece_spelling, tokens.texts))
    for id_ in added_ids:
        pieces[id_] = tokens.texts[id_]
    vocab = {piece: id_ for id_, piece in enumerate(pieces)}
    if len(vocab) < len(pieces):
        twice = next(piece for id_, piece in enumerate(pieces) if vocab[piece] != id_)
        raise tokens.damaged("tokens", f"has two spellings of {twice[:100]!r}")
    lowercases = tokens.value("normalizer.lowercase", True)
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "lowercase": lowercases,
        "strip_accents": tokens.value("normalizer.strip_accents", lowercases),
    }
    return Rules(
        model={
            "type": "WordPiece",
            "unk_token": pieces[tokens.required_id("unk")],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocab,
        },
        normalizers=[normalizer],
        pre_tokenizers=[{"type": "BertPreTokenizer"}],
        decoders=[{"type": "WordPiece", "prefix": "##", "cleanup": True}],
        added_ids=added_ids,
        before=[tokens.required_id("bos")],
        after=[tokens.required_id("sep")],
    )


def _unigram(tokens: Tokens) -> Rules:
    if len("".join(tokens.texts).encode()) > _MOST_UNIGRAM_BYTES:
        raise tokens.damaged("tokens", f"has over {_MOST_UNIGRAM_BYTES:,} bytes")
    scores = _scores(tokens)
    lowest = min((s for s, k in zip(scores, tokens.kinds, strict=True) if k == NORMAL), default=0)
    for id_, kind in enumerate(tokens.kinds):
        if kind == USER_DEFINED:
            scores[id_] = 0.0
        elif kind not in (NORMAL, UNUSED):
            # Worse than any other way to spell it, or normalised text could become a control token.
            scores[id_] = lowest * len(tokens.texts[id_]) - 1
    normalizers: list[Json] = [{"type": "NFC"}] if tokens.value("normalizer.nfc", False) else []
    normalizers += _precompiled(tokens)
    squeezes_spaces = tokens.value("remove_extra_whitespaces", False)
    if squeezes_spaces:
        normalizers += [_replace(" {2,}", " "), _replace(r"\A | \z", "")]
    adds_space = tokens.value("add_space_prefix", False) or squeezes_spaces
    return Rules(
        model={
            "type": "Unigram",
            "unk_id": tokens.required_id("unk"),
            "vocab": list(zip(tokens.texts, scores, strict=True)),
        },
        normalizers=normalizers + _space_markers(adds_space),
        pre_tokenizers=[],
        decoders=_space_decoders(adds_space),
        added_ids=_added_ids(tokens),
        before=_framing(tokens, "bos", False),
        after=_framing(tokens, "eos", True),
    )


def _added_ids(tokens: Tokens) -> list[int]:
    ids = [id_ for id_, kind in enumerate(tokens.kinds) if kind in ADDED_KINDS]
    size = sum(len(tokens.texts[id_]) for id_ in ids)
    if len(ids) > _MOST_ADDED_TOKENS or size > _MOST_ADDED_CHARACTERS:
        raise tokens.damaged("token_type", f"adds {len(ids):,} tokens of {size:,} characters")
    return ids


def _framing(tokens: Tokens, role: str, default: bool) -> list[int]:
    return [tokens.required_id(role)] if tokens.value(f"add_{role}_token", default) else []


def _scores(tokens: Tokens) -> list[float]:
    scores = tokens.per_token("scores", 0.0, float, int)
    if not math.isfinite(sum(scores)) or max(map(abs, scores)) > _LARGEST_SCORE:
        raise tokens.damaged("scores", "has a value that is not a finite float32")
    return scores


def _bpe(tokens: Tokens, merges: list[Any]) -> Json:
    return {"type": "BPE", "vocab": tokens.ids, "merges": merges}


def _listed_merges(tokens: Tokens) -> list[Any]:
    if (scheme := tokens.value("metaspace.prepend_scheme", "never")) != "never":
        raise tokens.unsupported(f"BPE with {scheme[:100]!r} in {PREFIX}metaspace.prepend_scheme")
    ids = tokens.ids
    # Of a repeated merge, llama.cpp keeps the first rank and the library would keep the last.
    merges = list(dict.fromkeys(tokens.array("merges", str)))
    needs_pairs = False
    for merge in merges:
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise tokens.damaged("merges", f"has {merge[:100]!r}, which its tokens do not allow")
        if " " in right or "#version" in left:
            needs_pairs = True
    # Strings are much quicker to write than pairs, but the library misreads those two kinds.
    return [merge.split(" ", 1) for merge in merges] if needs_pairs else merges


def _merges_from_scores(tokens: Tokens) -> list[tuple[str, str]]:
    """Return every pair of tokens that spells a third, the third's best score first."""
    ids = tokens.ids
    if sum(len(text) ** 2 for text in ids) > _MOST_SQUARED_CHARACTERS:
        raise tokens.damaged("tokens", "has far more long tokens than SentencePiece makes")
    # SentencePiece settles a tie by the leftmost pair. Ties are among runs of one character, where
    # that pair is the one whose left half has grown longest.
    ranked = sorted(
        (-score, -cut, text[:cut], text[cut:])
        for text, score in zip(ids, _scores(tokens), strict=True)
        for cut in range(1, len(text))
        if text[cut:] in ids and text[:cut] in ids
    )
    return [(left, right) for _, _, left, right in ranked]


def _respellings(tokens: Tokens, added_ids: list[int]) -> list[Json]:
    """Return decoders for added tokens such as "ü", which would pass for spellings of bytes."""
    texts = [tokens.texts[id_] for id_ in added_ids]
    texts = [text for text in texts if not text.isascii() and _BYTE_LETTERS.issuperset(text)]
    if len(texts) > _MOST_RESPELT_TOKENS:
        raise tokens.unsupported(f"{len(texts):,} added tokens that look like spellings of bytes")
    return [
        _replace(
            r"\A" + "".join(rf"\x{{{ord(letter):x}}}" for letter in text) + r"\z",
            "".join(_LETTER_BY_BYTE[byte] for byte in text.encode()),
        )
        # A respelling is longer than its text, so no later step matches it.
        for text in sorted(texts, key=len, reverse=True)
    ]


def _wordpiece_spelling(text: str) -> str:
    """Undo GGUF's spelling, which marks the start of a word instead of its continuation."""
    if text.startswith(_SPACE) and text != _SPACE:
        return text[1:]
    return text if text.startswith("[") and text.endswith("]") else f"##{text}"


def _precompiled(tokens: Tokens) -> list[Json]:
    values = tokens.array("precompiled_charsmap", int, is_required=False)
    if not values:
        return []
    table = bytes(value & 0xFF for value in values)  # They may be signed.
    if not charsmap.is_sound(table):
        raise tokens.damaged("precompiled_charsmap", "is not a sound normalisation table")
    return [{"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}]


def _space_markers(adds_space: bool) -> list[Json]:
    marker = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    return [{"type": "Prepend", "prepend": _SPACE}, marker] if adds_space else [marker]


def _space_decoders(adds_space: bool) -> list[Json]:
    steps = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return [*steps, strip] if adds_space else steps


def _replace(pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _split(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


MODELS: dict[str, Callable[[Tokens], Rules]] = {
    "gpt2": _byte_level_bpe,
    "llama": _sentencepiece_bpe,
    "gemma4": _gemma4,
    "bert": _wordpiece,
    "t5": _unigram,
}
"""By the name in `tokenizer.ggml.model`."""
