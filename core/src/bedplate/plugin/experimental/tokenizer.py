"""A checkpoint's tokenizer, and encoding untrusted text at a bounded cost."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from bedplate.plugin.errors import ContextLengthError, RequestError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# No vocabulary averages anywhere near this, so only text that is mostly dropped could be longer.
_MOST_CHARS_PER_TOKEN = 256
_CHARS_ALWAYS_READ = 2**20
# Tokens to spare for the word that is broken where a text is cut.
CUT_MARGIN = 256


@dataclass(frozen=True, kw_only=True)
class LoadedTokenizer:
    """A tokenizer, with the settings that the `tokenizers` library has no place for."""

    backend: Tokenizer
    """It must neither truncate nor pad. Threads share it, so do not change it later."""
    named_tokens: Mapping[str, str] = field(default_factory=dict)
    """The spellings of `bos_token`, `eos_token` and the like."""
    truncates_left: bool = False
    """A text that is too long to embed loses its start, and not its end."""
    cleans_up_spaces: bool = False
    """Decoding removes the space before punctuation and contractions."""

    @cached_property
    def special_tokens(self) -> frozenset[int]:
        """The ids of the tokens that `skip_special_tokens` leaves out."""
        added = self.backend.get_added_tokens_decoder()
        return frozenset(token_id for token_id, token in added.items() if token.special)


def check_unicode(text: str, param: str) -> None:
    """Raise `RequestError` for a string that cannot be encoded as UTF-8."""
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
    *shorter, longest = sizes_to_read(len(text), max_model_len)
    if longest < len(text):
        raise too_long
    check_unicode(text, param)
    if any(len(encode(text[:size])) > max_model_len + CUT_MARGIN for size in shorter):
        raise too_long
    return encode(text)


def sizes_to_read(num_chars: int, num_tokens: int) -> list[int]:
    """Return growing lengths at which to try a text, up to the most that is ever read."""
    longest = min(num_chars, max(_CHARS_ALWAYS_READ, _MOST_CHARS_PER_TOKEN * num_tokens))
    sizes = [8 * num_tokens + 8192]
    while sizes[-1] < longest:
        sizes.append(sizes[-1] * 2)
    return [*sizes[:-1], longest]
