"""A checkpoint's tokenizer: text to ids, and ids to text and bytes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from bedplate.models.files import read_json
from bedplate.plugin import ModelError, RequestError

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_BY_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
# No vocabulary averages anywhere near this, so a longer text cannot fit.
_MOST_CHARS_PER_TOKEN = 256


class Tokenizer:
    """`tokenizer.json`, with what the files beside it add. Safe from several threads."""

    def __init__(self, folder: Path) -> None:
        self.backend = _load_backend(folder / "tokenizer.json")
        config = read_optional_json(folder / "tokenizer_config.json")
        self.named_tokens = _read_named_tokens(folder, config, self.backend)
        """Spellings, by such names as `eos_token`."""
        try:
            _add_missing_tokens(self.backend, config, self.named_tokens)
        except (KeyError, TypeError, ValueError) as error:
            raise ModelError(
                f"The added tokens in {folder / 'tokenizer_config.json'} are malformed: {error!r}. "
                "Download or save it again."
            ) from error
        _modernise_llama(self.backend, config)
        self.special_tokens: dict[int, tokenizers.AddedToken] = {
            token_id: token
            for token_id, token in self.backend.get_added_tokens_decoder().items()
            if token.special
        }
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return encode_with(self.backend, text, add_special_tokens=add_special_tokens)

    def encode_start(self, text: str, most_tokens: int) -> tuple[list[int], bool]:
        """Cut the text's own tokens, so that the special ones stay. Say whether any was lost."""
        start = text[: _MOST_CHARS_PER_TOKEN * most_tokens]
        check_unicode(start, "inputs")
        (encoding,) = self.backend.encode_batch_fast([start], add_special_tokens=False)
        room = most_tokens - self.backend.num_special_tokens_to_add(False)
        if room < 1:
            raise RequestError(
                f"A context of {most_tokens} holds only special tokens. Raise max_model_len.",
                "inputs",
            )
        is_cut = len(start) < len(text) or len(encoding) > room
        encoding.truncate(room)
        return self.backend.post_process(encoding).ids, is_cut

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens)
        return text

    def token_bytes(self, token_id: int, *, starts_text: bool = False) -> bytes:
        """Return the UTF-8 that a token adds to a text. It may be only part of a character."""
        if starts_text:
            return self._spell(token_id, self.decode([token_id]))
        if token_id not in self._bytes:
            # Some decoders drop a text's first space, so see what a second copy adds.
            once, twice = self.decode([token_id]), self.decode([token_id] * 2)
            text = once if "\ufffd" in once else twice[len(once) :]
            self._bytes[token_id] = self._spell(token_id, text)
        return self._bytes[token_id]

    def _spell(self, token_id: int, text: str) -> bytes:
        if "\ufffd" in text:  # The decoder lost bytes that the vocabulary still shows.
            piece = self.backend.id_to_token(token_id) or ""
            if fallback := _FALLBACK_BYTE.fullmatch(piece):
                return bytes.fromhex(fallback[1])
            if all(letter in _BYTE_BY_LETTER for letter in piece):
                return bytes(_BYTE_BY_LETTER[letter] for letter in piece)
        return text.encode()


class Vocabulary(Sequence[bytes]):
    """Spells a token only when asked, since spelling all would slow the start."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self._ids = range(size)

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: Any) -> Any:
        found, spell = self._ids[index], self._tokenizer.token_bytes
        return list(map(spell, found)) if isinstance(found, range) else spell(found)


def encode_with(backend: tokenizers.Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, the batch call releases the GIL, so steps go on meanwhile.
    (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    token_ids: list[int] = encoding.ids
    return token_ids


def check_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text has a lone surrogate, U+{ord(text[error.start]):04X}, which is not a "
            "character. Remove it, or decode the text's source as UTF-8.",
            param,
        ) from None


def encode_within(
    encode: Callable[[str], list[int]], text: str, max_model_len: int, param: str
) -> list[int]:
    """Return `encode(text)`, but refuse a text far beyond the context without reading it all."""
    too_long = RequestError(
        f"The prompt has {len(text)} characters, which make far more tokens than the context of "
        f"{max_model_len} holds. Shorten it, or raise max_model_len.",
        param,
    )
    size = 8 * max_model_len + 65536
    if len(text) > max(size, _MOST_CHARS_PER_TOKEN * max_model_len):
        raise too_long
    check_unicode(text, param)
    while size < len(text):
        # The margin covers the word that the cut breaks.
        if len(encode(text[:size])) > max_model_len + _MOST_CHARS_PER_TOKEN:
            raise too_long
        size *= 2
    return encode(text)


def read_end_token_ids(folder: Path, tokenizer: Tokenizer | None, vocab_size: int) -> set[int]:
    """Return every token that any of the checkpoint's files calls an end of text."""
    found = []
    for name in ("generation_config.json", "config.json"):
        content = read_optional_json(folder / name)
        nested = content.get("text_config")
        value = {**(nested if isinstance(nested, dict) else {}), **content}.get("eos_token_id")
        token_ids = value if isinstance(value, list) else [] if value is None else [value]
        if any(type(token_id) is not int for token_id in token_ids):
            raise ModelError(
                f"eos_token_id in {folder / name} is {value!r}. Make it an id or a list of ids."
            )
        found += token_ids
    if tokenizer and (spelling := tokenizer.named_tokens.get("eos_token")):
        found.append(tokenizer.backend.token_to_id(spelling))
    return {token_id for token_id in found if token_id is not None and 0 <= token_id < vocab_size}


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _load_backend(path: Path) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"Cannot read {path}: {error}. Download or save it again.") from error
    backend.no_truncation()
    backend.no_padding()
    return backend


def _read_named_tokens(
    folder: Path, config: Mapping[str, Any], backend: tokenizers.Tokenizer
) -> dict[str, str]:
    named = {}
    model_config = read_optional_json(folder / "config.json")
    for name in ("bos_token", "eos_token"):
        token_id = model_config.get(f"{name}_id")
        if name not in config and type(token_id) is int:
            token = backend.get_added_tokens_decoder().get(token_id)
            named[name] = token and token.content
    older = read_optional_json(folder / "special_tokens_map.json")
    # As in transformers, the older file has the last word only beside an old config.
    named |= {**older, **config} if "added_tokens_decoder" in config else {**config, **older}
    spellings = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in named.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in spellings.items() if text and isinstance(text, str)}


def _add_missing_tokens(
    backend: tokenizers.Tokenizer, config: Mapping[str, Any], named: Mapping[str, str]
) -> None:
    """Fine-tunes often declare their new tokens in `tokenizer_config.json` alone."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    declared = config.get("added_tokens_decoder") or {}
    for token_id in sorted(declared, key=int):
        token = declared[token_id]
        if token["content"] not in known:
            flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
            known.add(token["content"])
    listed = config.get("additional_special_tokens") or config.get("extra_special_tokens") or ()
    extras = listed.values() if isinstance(listed, dict) else listed
    spellings = [*named.values(), *(text for text in extras if isinstance(text, str))]
    backend.add_special_tokens([text for text in spellings if text not in known])


def _modernise_llama(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """Old Llama files put a space after every special token. transformers corrects that on load."""
    is_llama = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if is_llama and backend.pre_tokenizer is None and config.get("add_prefix_space") is not False:
        backend.normalizer = None
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
            prepend_scheme="always" if config.get("legacy") else "first", split=False
        )


def has_tokenizer(folder: Path) -> bool:
    """Return whether the folder holds a vocabulary that `Tokenizer` can read."""
    return (folder / "tokenizer.json").exists()
