"""A model's vocabulary, indexed for llguidance."""

from __future__ import annotations

import secrets
import threading
from functools import lru_cache, partial
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from bedplate.plugin import ReplySpec, RequestError
from bedplate_server.structured import trial
from bedplate_server.structured.lark import MARKER_BYTE, marker_bytes

_lock = threading.Lock()  # Indexing is slow, and the first requests come together.


class Vocabulary:
    """llguidance's index of a model's tokens, and the latest grammars that were compiled for it."""

    def __init__(self, tokens: LLTokenizer, *, may_reason_later: bool = False) -> None:
        self.tokens = tokens
        self.may_reason_later = may_reason_later
        """Whether reasoning opens with a special token, which also counts in mid-reply."""
        self.compile = lru_cache(maxsize=32)(partial(_compile, tokens))


# Each model's last as long as its engine does. They are by the markers and the reasoning's opening.
_vocabularies: WeakKeyDictionary[Tokenizer, dict[object, Vocabulary]] = WeakKeyDictionary()


def index_vocabulary(tokenizer: Tokenizer, reply: ReplySpec | None) -> Vocabulary:
    """Return the cached index of a tokenizer. With `reply`, grammars can use its markers."""
    with _lock:
        if tokenizer not in _vocabularies:
            _vocabularies[tokenizer] = {None: Vocabulary(_index(tokenizer))}
        known = _vocabularies[tokenizer]
        key = (tuple(reply.markers.items()), reply.format.reasoning or "") if reply else None
        if key is not None and key not in known:
            known[key] = _index_markers(tokenizer, known[None].tokens, *key)
        return known[key]


def _compile(tokens: LLTokenizer, grammar: str, cache_salt: str | None) -> LLMatcher:
    return LLMatcher(tokens, grammar, log_level=0, limits=trial.LIMITS)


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


def _index_markers(
    tokenizer: Tokenizer, plain: LLTokenizer, markers: tuple[tuple[str, int], ...], reasoning: str
) -> Vocabulary:
    """Give each marker bytes that no text can spell, so that terminals can have markers in them."""
    added = tokenizer.get_added_tokens_decoder()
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
    return Vocabulary(LLTokenizer(wrapper), may_reason_later=opens_specially)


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
