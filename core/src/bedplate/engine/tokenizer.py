"""Text to token ids, and token ids to text: all at once, or a token at a time."""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import tokenizers
from tokenizers import normalizers

from bedplate.plugin.experimental import LoadedTokenizer
from bedplate.plugin.experimental.tokenizer import CUT_MARGIN, check_unicode, sizes_to_read

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_BY_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
# What `clean_up_tokenization_spaces` joins to the word before it.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Tokenizer:
    """Encodes and decodes text with a checkpoint's vocabulary. Safe from several threads."""

    def __init__(self, loaded: LoadedTokenizer) -> None:
        self.loaded = loaded
        self.backend = loaded.backend
        self.special_tokens = loaded.special_tokens
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL, so steps go on meanwhile.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        token_ids: list[int] = encoding.ids
        return token_ids

    def encode_truncated(
        self, text: str, most_tokens: int, *, lowercases: bool = False
    ) -> tuple[list[int], bool]:
        """Return at most `most_tokens` ids, and whether the text had more.

        The text's own tokens are cut, on the checkpoint's side, so that the special ones stay.
        """
        backend = self._lowercasing if lowercases else self.backend
        encoding, is_cut = self._read(backend, text, most_tokens)
        room = most_tokens - backend.num_special_tokens_to_add(False)
        is_cut |= self._cut(encoding, room)
        return backend.post_process(encoding).ids[:most_tokens], is_cut

    def encode_pair(
        self, first: str, second: str, most_tokens: int
    ) -> tuple[tokenizers.Encoding, bool]:
        """As `encode_truncated`, for two texts. The longer is cut first, then both evenly."""
        read = (self._read(self.backend, text, most_tokens) for text in (first, second))
        pair, were_cut = zip(*read, strict=True)
        room = most_tokens - self.backend.num_special_tokens_to_add(True)
        shorter, longer = sorted(pair, key=len)
        is_cut = any(were_cut) or len(shorter) + len(longer) > room
        if is_cut:
            self._cut(shorter, room // 2)
            self._cut(longer, room - len(shorter))
        return self.backend.post_process(*pair), is_cut

    def _read(
        self, backend: tokenizers.Tokenizer, text: str, most_tokens: int
    ) -> tuple[tokenizers.Encoding, bool]:
        """Encode enough of the side that truncation keeps. Say whether that was less than all."""
        for size in sizes_to_read(len(text), most_tokens):
            part = text[len(text) - size :] if self.loaded.truncates_left else text[:size]
            check_unicode(part, "inputs")
            (encoding,) = backend.encode_batch_fast([part], add_special_tokens=False)
            if len(encoding) > most_tokens + CUT_MARGIN:
                break
        return encoding, len(part) < len(text)

    def _cut(self, encoding: tokenizers.Encoding, length: int) -> bool:
        """Truncate in place, and return whether that removed anything."""
        is_long, side = len(encoding) > length, "left" if self.loaded.truncates_left else "right"
        # Truncation keeps the rest as pieces of the same length, so first make those few.
        encoding.truncate(max(length, CUT_MARGIN), direction=side)
        encoding.truncate(max(length, 0), direction=side)
        return is_long

    def count_prefix(self, prefix: str, *, lowercases: bool) -> int:
        """Return how many tokens `prefix` takes at a text's start, with special ones before it."""
        encoding = (self._lowercasing if lowercases else self.backend).encode(prefix)
        return len(encoding) - sum(encoding.special_tokens_mask[-1:])

    @cached_property
    def _lowercasing(self) -> tokenizers.Tokenizer:
        """A copy of the backend that lower-cases all but its special tokens."""
        copy = tokenizers.Tokenizer.from_str(self.backend.to_str())
        steps = [] if copy.normalizer is None else [copy.normalizer]
        copy.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
        return copy

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        # Only the batch form releases the GIL.
        text: str = self.backend.decode_batch([token_ids], skip_special_tokens)[0]
        for spaced in _SPACED if self.loaded.cleans_up_spaces else ():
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
    """Each token's bytes, by id. Computed on demand, since doing all would slow the start."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self._ids = range(size)

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: Any) -> Any:
        found, spell = self._ids[index], self._tokenizer.token_bytes
        return list(map(spell, found)) if isinstance(found, range) else spell(found)


class Detokenizer:
    """Turns tokens into the text that they add to a prompt, in whole characters."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special_tokens: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_tokens if skip_special_tokens else {}
        self._starts_text = all(token in self._skipped for token in prompt)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        data = self._tokenizer.token_bytes(token, starts_text=self._starts_text)
        self._starts_text = False
        return self._utf8.decode(data)

    @property
    def is_mid_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def flush(self) -> str:
        """Return U+FFFD if a character was left incomplete."""
        return self._utf8.decode(b"", final=True)
