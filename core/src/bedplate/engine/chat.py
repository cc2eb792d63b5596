"""From a conversation to a prompt in which only the template can write special tokens."""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import tokenizers

from bedplate.engine.chat_template import ChatTemplate
from bedplate.engine.tokenizer import Tokenizer, encode_with, encode_within
from bedplate.plugin import RequestError

Conversation: TypeAlias = Sequence[Mapping[str, Any]]
Tools: TypeAlias = Sequence[Mapping[str, Any]]

_MOST_NESTING = 64


class ChatEncoder:
    """Swaps special tokens' spellings in the caller's text for stand-ins while the template runs.

    Afterwards the roles are reversed: the caller's spellings return, the template's become
    aliases, and a twin of the tokenizer that knows only the aliases reads the result.
    """

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self.template = ChatTemplate(folder)
        self._tokenizer = tokenizer
        # Digits pass unchanged through a template's filters, and no caller can guess these.
        self._nonce = f"{secrets.randbits(96):029d}"
        self._ids = {token.content: id_ for id_, token in tokenizer.special_tokens.items()}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._spelling = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._either = re.compile(rf"{self._nonce}(\d{{9}})|{self._spelling.pattern}")

    def encode(
        self,
        messages: Conversation,
        tools: Tools | None,
        template_args: Mapping[str, Any] | None,
        max_model_len: int,
    ) -> list[int]:
        text = self.template.render(
            {
                **self._tokenizer.named_tokens,
                "add_generation_prompt": True,
                "documents": None,
                **self._disguise(_check_template_args(template_args), "template_args"),
                "messages": self._disguise(_check_messages(messages), "messages"),
                "tools": self._disguise(_check_tools(tools), "tools"),
            }
        )
        if self._nonce not in text:
            return encode_within(self._encode_plain, text, max_model_len, "messages")
        text = self._either.sub(self._swap, text)
        return encode_within(self._encode_aliased, text, max_model_len, "messages")

    def _disguise(self, value: Any, param: str, depth: int = 0) -> Any:
        """Return a copy made of plain data, so that a template can call nothing of the caller's."""
        if depth > _MOST_NESTING:
            raise RequestError(f"{param} is nested over {_MOST_NESTING} deep. Flatten it.", param)
        if isinstance(value, str):
            return self._spelling.sub(
                lambda found: self._stand_in(self._ids[found[0]]), str.__str__(value)
            )
        if value is None or type(value) in (bool, int, float):
            return value
        if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
            return {
                self._disguise(key, param): self._disguise(item, param, depth + 1)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._disguise(item, param, depth + 1) for item in value]
        raise RequestError(
            f"{param} holds a {type(value).__name__} that is not JSON data. Use dicts, lists, "
            "strings and numbers.",
            param,
        )

    def _stand_in(self, token_id: int) -> str:
        return f"{self._nonce}{token_id:09d}"

    def _swap(self, found: re.Match[str]) -> str:
        if found[1]:
            return str(self._tokenizer.special_tokens[int(found[1])].content)
        return self._stand_in(self._ids[found[0]])

    def _encode_plain(self, text: str) -> list[int]:
        # The template writes the BOS token itself.
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _encode_aliased(self, text: str) -> list[int]:
        twin, originals = self._twin
        return [
            originals.get(id_, id_) for id_ in encode_with(twin, text, add_special_tokens=False)
        ]

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """Cutting the text at each special token instead would change the spaces around them."""
        twin = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
        twin.encode_special_tokens = True
        special = self._tokenizer.special_tokens
        twin.add_tokens(
            [
                tokenizers.AddedToken(
                    self._stand_in(token_id),
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for token_id, token in special.items()
            ]
        )
        aliases = {token.content: id_ for id_, token in twin.get_added_tokens_decoder().items()}
        return twin, {aliases[self._stand_in(id_)]: id_ for id_ in special}


def split_conversations(messages: Any) -> list[Any]:
    """Return one conversation, or a list of them, as a list."""
    is_many = _is_list(messages) and messages and _is_list(messages[0])
    return list(messages) if is_many else [messages]


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _check_messages(messages: Any) -> list[dict[str, Any]]:
    if not _is_list(messages) or not messages:
        raise RequestError(
            "messages must be a list of at least one message, such as "
            "[{'role': 'user', 'content': 'Hello'}].",
            "messages",
        )
    return [_check_message(message, f"messages[{at}]") for at, message in enumerate(messages)]


def _check_message(message: Any, name: str) -> dict[str, Any]:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not role or not isinstance(role, str):
        raise RequestError(f"{name} must be a dict with a role, such as 'user'.", "messages")
    content = message.get("content")
    if content is None and role == "assistant":  # as when it only called tools
        content = ""
    elif _is_list(content):
        content = "".join(_text_of(part, name) for part in content)
    elif not isinstance(content, str):
        raise RequestError(f"{name} needs content: a string or a list of text parts.", "messages")
    # Templates ask whether a key is there, and would print a null as "None".
    return {key: item for key, item in {**message, "content": content}.items() if item is not None}


def _text_of(part: Any, name: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            problem = f"a part of type {kind[:40]!r}, which is not supported"
        case _:
            problem = "a malformed part"
    raise RequestError(
        f"{name} has {problem}. Send parts as {{'type': 'text', 'text': '...'}}.", "messages"
    )


def _check_tools(tools: Any) -> Any:
    if tools is None or (_is_list(tools) and all(isinstance(tool, Mapping) for tool in tools)):
        return tools or None
    raise RequestError("tools must be a list of dicts, each a tool's JSON schema.", "tools")


def _check_template_args(args: Any) -> Any:
    if args is None:
        return {}
    if not isinstance(args, Mapping) or not all(isinstance(name, str) for name in args):
        raise RequestError("template_args must be a dict, by variable name.", "template_args")
    for name in ("messages", "tools"):
        if name in args:
            raise RequestError(
                f"template_args cannot set {name!r}. Pass it as its own argument.", "template_args"
            )
    return args
