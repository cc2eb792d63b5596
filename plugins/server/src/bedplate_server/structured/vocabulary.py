"""A model's vocabulary, indexed for llguidance."""

from __future__ import annotations

import secrets
import threading
from dataclasses import dataclass
from functools import lru_cache

from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from bedplate.plugin import ReplySpec, RequestError
from bedplate_server.structured.lark import MARKER_BYTE, marker_bytes

_lock = threading.Lock()  # Indexing is slow, and the first requests come together.


@dataclass(frozen=True)
class Vocabulary:
    """llguidance's index of a model's tokens."""

    tokens: LLTokenizer
    may_reason_later: bool = False
    """Whether reasoning opens with a special token, which the parser also heeds in mid-reply."""


def index_vocabulary(tokenizer: Tokenizer, reply: ReplySpec | None) -> Vocabulary:
    """Return the cached index of a tokenizer. With `reply`, grammars can use its markers."""
    with _lock:
        if reply is None:
            return Vocabulary(_index(tokenizer))
        return _index_markers(tokenizer, tuple(reply.markers.items()), reply.format.reasoning or "")


@lru_cache(maxsize=2)
def _index(tokenizer: Tokenizer) -> LLTokenizer:
    """Index a tokenizer, with a dummy EOS token added.

    llguidance fixes its EOS token in the index, while our end tokens depend on the request.
    """
    extended = Tokenizer.from_str(tokenizer.to_str())
    dummy = f"<|{secrets.token_hex(8)}|>"
    extended.add_special_tokens([dummy])
    try:
        return LLTokenizer(extended.to_str(), eos_token=extended.token_to_id(dummy))
    except ValueError as error:
        raise RequestError(
            f"Structured output does not work with this model's tokenizer: {error}.", "extra"
        ) from None


@lru_cache(maxsize=2)
def _index_markers(
    tokenizer: Tokenizer, markers: tuple[tuple[str, int], ...], reasoning: str
) -> Vocabulary:
    """Give each marker bytes that no text can spell, so that terminals can have markers in them."""
    plain, added = _index(tokenizer), tokenizer.get_added_tokens_decoder()
    tokens = [plain.decode_bytes([token]) for token in range(plain.vocab_size)]
    special = {plain.eos_token, *(token for token in added if added[token].special)}
    special.update(
        token for token, text in enumerate(tokens) if not text or max(text) >= MARKER_BYTE
    )
    opens_specially = any(
        token in special and reasoning.lstrip().startswith(text) for text, token in markers
    )
    for index, (_, token) in enumerate(markers):
        tokens[token] = marker_bytes(index)
        special.discard(token)
    for token in special:  # No grammar of ours allows these.
        tokens[token] = b"<%d>" % token
    wrapper = TokenizerWrapper(_Tokens(tokens, sorted(special), plain))
    return Vocabulary(LLTokenizer(wrapper), opens_specially)


class _Tokens:
    """A token list with the interface that llguidance's `TokenizerWrapper` expects."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], special: list[int], plain: LLTokenizer) -> None:
        self.tokens = tokens
        self.special_token_ids = special
        self.eos_token_id = plain.eos_token
        self._plain = plain

    def __call__(self, text: bytes) -> list[int]:
        return self._plain.tokenize_bytes(text)
