"""Reads a vocabulary in each format that checkpoints publish."""

from __future__ import annotations

import struct
from collections import defaultdict
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from bedplate.builtin.tokenizer.config import TokenizerConfig
from bedplate.plugin import ModelError, UnsupportedError

WHOLE = "tokenizer.json"

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTER]+|\p{N}| ?[^\sLETTER\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_LETTERS = {"Qwen2": r"\p{L}", "Qwen3_5": r"\p{L}\p{M}"}
# Numbers in SentencePiece's protobuf schema.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_MODEL_TYPE, _BPE = 3, 2
_CHARSMAP, _ADDS_SPACE, _SQUEEZES_SPACES = 2, 3, 4


def find_vocabulary(folder: Path) -> Path | None:
    return next((folder / name for name in _READERS if (folder / name).exists()), None)


def read_vocabulary(path: Path, config: TokenizerConfig) -> Tokenizer:
    """Return a tokenizer with the usual rules for the file's format, or the file's own."""
    try:
        return _READERS[path.name](path, config)
    except UnsupportedError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"Cannot read {path}: {error}. Download or save it again.") from error


def marked_space_decoder(*, adds_space: bool) -> decoders.Decoder:
    """Return the decoder of a SentencePiece BPE vocabulary."""
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if adds_space else steps)


def _read_whole(path: Path, config: TokenizerConfig) -> Tokenizer:
    return Tokenizer.from_file(str(path))


def _read_wordpiece(path: Path, config: TokenizerConfig) -> Tokenizer:
    _require(path, config, "Bert")
    unknown = config.stated_tokens().get("unk_token", "[UNK]")
    with path.open(encoding="utf-8-sig") as lines:
        vocab = {line.rstrip("\n"): id_ for id_, line in enumerate(lines)}
    backend = Tokenizer(models.WordPiece(vocab, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _read_byte_level(path: Path, config: TokenizerConfig) -> Tokenizer:
    _require(path, config, "GPT2", "Roberta", *_QWEN_LETTERS)
    backend = Tokenizer(models.BPE.from_file(str(path), str(path.with_name("merges.txt"))))
    letters = _QWEN_LETTERS.get(config.kind)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not letters)
    if letters:
        words = pre_tokenizers.Split(Regex(_QWEN_WORDS.replace("LETTER", letters)), "isolated")
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, backend.pre_tokenizer])
    backend.decoder = decoders.ByteLevel()
    return backend


def _read_sentencepiece(path: Path, config: TokenizerConfig) -> Tokenizer:
    _require(path, config, "Llama", "XLMRoberta")
    proto = _parse(path.read_bytes())
    pieces = [
        (piece[_TEXT][0].decode(), _score(piece), _first(piece, _TYPE, _NORMAL))
        for piece in map(_parse, proto[_PIECES])
    ]
    rules = _parse(_first(proto, _NORMALIZER, b""))
    charsmap = _first(rules, _CHARSMAP, b"")
    steps: list[normalizers.Normalizer] = [normalizers.Precompiled(charsmap)] if charsmap else []
    if "XLMRoberta" in (config.kind, config.declared_kind):
        backend = _xlm_roberta(pieces)
    elif _first(_parse(_first(proto, _TRAINER, b"")), _MODEL_TYPE, None) == _BPE:
        adds_space = bool(_first(rules, _ADDS_SPACE, True))
        is_legacy = config.fields.flag("legacy", True)
        backend = _sentencepiece_bpe(pieces, adds_space, is_legacy)
        if _first(rules, _SQUEEZES_SPACES, True):
            steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
        if adds_space and is_legacy:  # SentencePiece adds its space even before another.
            steps.append(normalizers.Replace(Regex(r"\A[ ▁]"), "▁▁"))
    else:
        raise _unsupported(path, "a SentencePiece model that is not BPE")
    if steps:
        backend.normalizer = normalizers.Sequence(steps)
    return backend


def _xlm_roberta(pieces: list[tuple[str, float, int]]) -> Tokenizer:
    """Build XLM-R's tokenizer. It has fairseq's ids and special tokens, not the file's."""
    first = [(text, 0.0) for text in ("<s>", "<pad>", "</s>", "<unk>")]
    vocab = [*first, *((text, score) for text, score, _ in pieces[3:]), ("<mask>", 0.0)]
    backend = Tokenizer(models.Unigram(vocab, unk_id=3))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    backend.decoder = decoders.Metaspace()
    return backend


def _sentencepiece_bpe(
    pieces: list[tuple[str, float, int]], adds_space: bool, is_legacy: bool
) -> Tokenizer:
    vocab = {text: id_ for id_, (text, _, _) in enumerate(pieces)}
    scores = {text: score for text, score, kind in pieces if kind == _NORMAL}
    # The file lists no merges: any two pieces merge into a third, the best score first.
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(scores, key=lambda text: -scores[text])
        for cut in range(1, len(text))
        if text[:cut] in scores and text[cut:] in scores
    ]
    unknown = next((text for text, _, kind in pieces if kind == _UNKNOWN), None)
    model = models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = Tokenizer(model)
    scheme = "never" if not adds_space else "always" if is_legacy else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = marked_space_decoder(adds_space=adds_space)
    backend.add_tokens(
        [
            AddedToken(text, normalized=False, special=kind != _USER_DEFINED)
            for text, _, kind in pieces
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    return backend


def _parse(message: bytes) -> dict[int, list[Any]]:
    """Return a protobuf message's values by field number."""
    from google.protobuf import empty_pb2, unknown_fields  # type: ignore[import-untyped]

    values = defaultdict(list)
    for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message)):
        values[field.field_number].append(field.data)
    return values


def _first(values: dict[int, list[Any]], number: int, default: Any) -> Any:
    return next(iter(values[number]), default)


def _score(piece: dict[int, list[Any]]) -> float:
    return float(struct.unpack("<f", struct.pack("<I", _first(piece, _SCORE, 0)))[0])


def _require(path: Path, config: TokenizerConfig, *kinds: str) -> None:
    """Refuse other classes: without tokenizer.json, only the class says how to split words."""
    if config.kind not in kinds and config.declared_kind not in kinds:
        raise _unsupported(path, f"for the class {config.declared_kind or 'Auto'}Tokenizer")


def _unsupported(path: Path, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path} is {what}, which Bedplate reads only from a {WHOLE}. Write one with "
        "transformers' save_pretrained."
    )


_READERS = {
    WHOLE: _read_whole,
    "vocab.txt": _read_wordpiece,
    "vocab.json": _read_byte_level,
    "tokenizer.model": _read_sentencepiece,
    "sentencepiece.bpe.model": _read_sentencepiece,
}
