"""Keeps the caller's text apart from the template's markers, from rendering to token ids.

While the template runs, markers in the caller's text are replaced by placeholders. Afterwards the
caller's text returns, the template's markers become aliases, and a twin of the tokenizer that
knows them only by those aliases reads the result.
"""

from __future__ import annotations

import json
import secrets
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import tokenizers

from bedplate.builtin.chat.prompt.markers import Markers
from bedplate.builtin.chat.prompt.messages import Call, Message
from bedplate.plugin import ContextLengthError, RequestError
from bedplate.plugin.experimental import LoadedTokenizer, encode_within

_MOST_NESTING = 64
_INDEX_DIGITS = 9


class Escaper:
    """Replaces markers in one request's data by placeholders, and restores them.

    A strict one also replaces whatever could become part of a marker.
    """

    def __init__(self, markers: Markers, max_model_len: int, *, is_strict: bool) -> None:
        self._markers = markers
        self._pattern = markers.strict_pattern if is_strict else markers.pattern
        self._insides = markers.insides if is_strict else ()
        self._max_model_len = max_model_len
        # Placeholders are long, so their number is bounded. No prompt that fits needs this many.
        self._allowance = 8 * max_model_len + 65536
        self._nonce = _make_nonce()
        self._indices: dict[str, str] = {}

    def escape(self, value: Any, param: str, *, is_generated: bool = False, depth: int = 0) -> Any:
        """Return a copy made of plain data, so that a template can call nothing of the caller's.

        Text that the model generated keeps the markers that the model writes.
        """
        if depth > _MOST_NESTING:
            raise RequestError(f"{param} is nested over {_MOST_NESTING} deep. Flatten it.", param)
        if isinstance(value, str):
            return self._escape_text(str.__str__(value), is_generated)
        if value is None or type(value) in (bool, int, float):
            return value
        inner = partial(self.escape, param=param, is_generated=is_generated, depth=depth + 1)
        if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
            return {inner(key): inner(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [inner(item) for item in value]
        raise RequestError(
            f"{param} holds a {type(value).__name__} that is not JSON data. Use dicts, lists, "
            "strings and numbers.",
            param,
        )

    def escape_message(self, message: Message) -> Message:
        escape = partial(self.escape, param="messages")
        content = escape(message.content, is_generated=message.role == "assistant")
        calls = (
            Call(
                escape(call.id),
                escape(call.name),
                escape(call.arguments),
                call.result and self.escape_message(call.result),
            )
            for call in message.calls
        )
        # A template may make a role's marker by bracketing its name.
        role = self._pattern.sub(lambda it: self._placeholder(it[0]), str.__str__(message.role))
        return Message(
            role=role,
            content=tuple(content) if isinstance(content, list) else content,
            reasoning=escape(message.reasoning, is_generated=True),
            calls=tuple(calls),
            call_id=escape(message.call_id),
            extra=escape(message.extra),
        )

    def restore(self, text: str) -> str:
        originals = {index: original for original, index in self._indices.items()}
        first, *pieces = text.split(self._nonce)
        return first + "".join(
            originals.get(piece[:_INDEX_DIGITS], "") + piece[_INDEX_DIGITS:] for piece in pieces
        )

    def _escape_text(self, text: str, is_generated: bool) -> str:
        if text.strip() in self._insides:
            return text.replace(text.strip(), self._placeholder(text.strip()))
        kept = self._markers.generated if is_generated else ()
        return self._pattern.sub(
            lambda found: found[0] if found[0] in kept else self._placeholder(found[0]), text
        )

    def _placeholder(self, text: str) -> str:
        self._allowance -= 1
        if self._allowance < 0:
            raise ContextLengthError(
                f"The conversation has far more tokens than the context of {self._max_model_len} "
                "holds. Shorten it, or raise max_model_len.",
                "messages",
            )
        return self._nonce + self._indices.setdefault(
            text, f"{len(self._indices):0{_INDEX_DIGITS}}"
        )


class MarkedEncoder:
    """Encodes a rendered prompt so that its markers, and nothing else, get the markers' ids."""

    def __init__(self, tokenizer: LoadedTokenizer, markers: Markers) -> None:
        self.markers = markers
        self._backend = tokenizer.backend
        self._marker_ids = frozenset(markers.ids.values())
        self._nonce = _make_nonce()

    def encode(self, text: str, escaper: Escaper, max_model_len: int) -> list[int]:
        def encode(backend: tokenizers.Tokenizer, text: str) -> list[int]:
            return encode_within(partial(_encode, backend), text, max_model_len, "messages")

        # The twin takes time and memory to build, and most prompts have no need of it. The ids
        # are what is checked, since a normalizer can make a marker of other characters.
        token_ids = encode(self._backend, escaper.restore(text))
        if [id_ for id_ in token_ids if id_ in self._marker_ids] == self.markers.ids_in(text):
            return token_ids
        aliased = self.markers.pattern.sub(lambda found: self._alias(found[0]), text)
        return encode(self._twin, escaper.restore(aliased))

    def _alias(self, spelling: str) -> str:
        token_id = self.markers.ids.get(spelling)
        return spelling if token_id is None else f"{self._nonce}{token_id:0{_INDEX_DIGITS}}"

    @cached_property
    def _twin(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that knows each marker only by its alias.

        Cutting the text at each marker instead would change the spaces around them.
        """
        raw = json.loads(self._backend.to_str())
        for token in raw["added_tokens"]:
            token["content"] = self._alias(token["content"])
        # The model may have the markers as pieces too, and would then make them of plain text.
        model = raw["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {self._alias(piece): id_ for piece, id_ in model["vocab"].items()}
        else:
            model["vocab"] = [(self._alias(piece), score) for piece, score in model["vocab"]]
        if model.get("unk_token"):
            model["unk_token"] = self._alias(model["unk_token"])
        if "merges" in model:
            markers = self.markers.ids.keys()
            model["merges"] = [
                pair for pair in model["merges"] if markers.isdisjoint((*pair, "".join(pair)))
            ]
        return tokenizers.Tokenizer.from_str(json.dumps(raw))


def _encode(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    # The template writes the BOS token itself. Only the batch call releases the GIL.
    token_ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return token_ids


def _make_nonce() -> str:
    """Return digits that no caller can guess. A template's filters leave digits unchanged."""
    return f"{secrets.randbits(96):029d}"
