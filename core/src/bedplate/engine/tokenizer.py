"""A checkpoint's tokenizer: text to ids, and ids to text and bytes."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tokenizers

from bedplate.checkpoint.tokenizer.config import TokenizerConfig, read_optional_json
from bedplate.checkpoint.tokenizer.loading import load_backend, lowercasing_copy
from bedplate.checkpoint.tokenizer.vocabularies import find_vocabulary
from bedplate.plugin import ContextLengthError, ModelError, RequestError

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_BY_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
# No vocabulary averages anywhere near this, so only text that is mostly dropped could be longer.
_MOST_CHARS_PER_TOKEN = 256
_CHARS_ALWAYS_READ = 2**20
# Tokens to spare for the word that is broken where a text is cut.
_MARGIN = 256
# What `clean_up_tokenization_spaces` joins to the word before it.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Tokenizer:
    """Encodes and decodes text with a checkpoint's vocabulary. Safe from several threads."""

    def __init__(self, folder: Path) -> None:
        config = TokenizerConfig(folder)
        self.backend, self.named_tokens = load_backend(folder, config)
        saved_side = (self.backend.truncation or {}).get("direction", "right")
        self._keeps_end = config.fields.text("truncation_side", saved_side) == "left"
        self.backend.no_truncation()
        self.backend.no_padding()
        # BPE keeps a text's own spaces, so transformers cleans up only after the other kinds.
        is_bpe = isinstance(self.backend.model, tokenizers.models.BPE)
        self._cleans_up = not is_bpe and config.fields.flag("clean_up_tokenization_spaces", False)
        self.special_tokens: dict[int, tokenizers.AddedToken] = {
            token_id: token
            for token_id, token in self.backend.get_added_tokens_decoder().items()
            if token.special
        }
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return encode_with(self.backend, text, add_special_tokens=add_special_tokens)

    def encode_truncated(
        self, text: str, most_tokens: int, *, lowercases: bool = False
    ) -> tuple[list[int], bool]:
        """Return at most `most_tokens` ids, and whether the text had more.

        The text's own tokens are cut, on the checkpoint's side, so that the special ones stay.
        """
        backend = self._lowercasing if lowercases else self.backend
        room = most_tokens - backend.num_special_tokens_to_add(False)
        for size in _sizes_to_read(len(text), most_tokens):
            part = text[len(text) - size :] if self._keeps_end else text[:size]
            check_unicode(part, "inputs")
            (encoding,) = backend.encode_batch_fast([part], add_special_tokens=False)
            if len(encoding) > most_tokens + _MARGIN:
                break
        is_cut = len(part) < len(text) or len(encoding) > room
        side = "left" if self._keeps_end else "right"
        # Truncation keeps the rest as pieces of the same length, so first make those few.
        encoding.truncate(max(room, _MARGIN), direction=side)
        encoding.truncate(max(room, 0), direction=side)
        return backend.post_process(encoding).ids[:most_tokens], is_cut

    @cached_property
    def _lowercasing(self) -> tokenizers.Tokenizer:
        return lowercasing_copy(self.backend)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        # Only the batch form releases the GIL.
        text: str = self.backend.decode_batch([token_ids], skip_special_tokens)[0]
        for spaced in _SPACED if self._cleans_up else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def token_bytes(self, token_id: int, *, starts_text: bool = False) -> bytes:
        """Return the UTF-8 that a token adds to a text. It may be only part of a character."""
        decode = partial(self.backend.decode, skip_special_tokens=False)
        if starts_text:
            return self._spell(token_id, decode([token_id]))
        if token_id not in self._bytes:
            # Some decoders drop a text's first space, so see what a second copy adds.
            once, twice = decode([token_id]), decode([token_id] * 2)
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
    too_long = ContextLengthError(
        f"The prompt has {len(text)} characters, which make far more tokens than the context of "
        f"{max_model_len} holds. Shorten it, or raise max_model_len.",
        param,
    )
    *shorter, longest = _sizes_to_read(len(text), max_model_len)
    if longest < len(text):
        raise too_long
    check_unicode(text, param)
    if any(len(encode(text[:size])) > max_model_len + _MARGIN for size in shorter):
        raise too_long
    return encode(text)


def _sizes_to_read(num_chars: int, num_tokens: int) -> list[int]:
    """Return growing lengths at which to try a text, up to the most that is ever read."""
    longest = min(num_chars, max(_CHARS_ALWAYS_READ, _MOST_CHARS_PER_TOKEN * num_tokens))
    sizes = [8 * num_tokens + 8192]
    while sizes[-1] < longest:
        sizes.append(sizes[-1] * 2)
    return [*sizes[:-1], longest]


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


def has_tokenizer(folder: Path) -> bool:
    """Return whether the folder holds a vocabulary for `Tokenizer` to read."""
    return find_vocabulary(folder) is not None
