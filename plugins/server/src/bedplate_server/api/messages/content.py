"""The content blocks of a Messages request, and their conversion to those of a chat."""

from __future__ import annotations

import base64
import reprlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from bedplate_server.api.bodies import Body, BodyT, read_body
from bedplate_server.api.conversation import image_part
from bedplate_server.api.errors import ApiError

Content = SkipValidation[str | list[dict[str, Any]]]
"""A string or a list of blocks. `read_blocks` validates it."""

SIGNATURE = "bedplate."
"""The prefix of our thinking signatures. Nothing is really signed or verified.

Clients send back only thinking that has a signature.
"""


def read_part(kind: type[BodyT], given: Any, path: str) -> BodyT:
    """Validate a nested object of the request. An error's message starts with its `path`."""
    try:
        return read_body(kind, given)
    except ApiError as error:
        raise refusal(path, str(error)) from None


def refusal(path: str, reason: str) -> ApiError:
    return ApiError(f"{path}: {reason}", path)


class Typed(Body):
    """Base of the objects whose class is chosen by their `type` field."""

    IGNORED = frozenset({"type", "cache_control"})


class Text(Typed):
    """A `text` block."""

    # The SDKs add the last two to a reply's blocks, which callers then send back.
    IGNORED = Typed.IGNORED | {"citations", "parsed_output", "parsed"}

    text: str

    def as_text(self, path: str) -> str:
        return self.text


class Image(Typed):
    """An `image` block. Only its own bytes are supported as its source."""

    source: dict[str, Any]

    def as_part(self, path: str) -> dict[str, Any]:
        match self.source:
            case {"type": "base64", "data": str(data)}:
                return image_part(f"data:;base64,{data}")
        raise refusal(
            f"{path}.source",
            "An image's URL or file is never fetched. Send the image itself, as "
            "{'type': 'base64', 'media_type': 'image/png', 'data': ...}.",
        )


class _Citable(Typed):
    """Base of the blocks that may ask for citations, which are not supported."""

    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {"citations": ({}, {"enabled": False})}

    title: str = ""


class Document(_Citable):
    """A `document` block. Only text sources are supported."""

    source: dict[str, Any]
    context: str = ""

    def as_text(self, path: str) -> str:
        match self.source:
            case {"type": "text", "data": str(text)}:
                texts = [text]
            case {"type": "content", "content": content}:
                texts = read_texts(content, f"{path}.source.content")
            case _:
                raise refusal(
                    f"{path}.source",
                    "Only a document of text can be read, not a PDF, URL or file. Send its text "
                    "as {'type': 'text', 'media_type': 'text/plain', 'data': ...}.",
                )
        return "\n".join(filter(None, [self.title, self.context, *texts]))


class SearchResult(_Citable):
    """A `search_result` block."""

    source: str
    content: Content

    def as_text(self, path: str) -> str:
        texts = read_texts(self.content, f"{path}.content")
        return "\n".join(filter(None, [self.title, self.source, *texts]))


class ToolReference(Typed):
    """A result of the client's own tool search, which loads a deferred tool."""

    tool_name: str

    def as_text(self, path: str) -> str:
        return f"The tool {self.tool_name} is available."


class Thinking(Typed):
    """A `thinking` block of an earlier reply. If its text was omitted, the signature holds it."""

    thinking: str = ""
    signature: str = ""

    def as_text(self, path: str) -> str:
        if self.thinking or not self.signature.startswith(SIGNATURE):
            return self.thinking
        try:
            return base64.b64decode(self.signature.removeprefix(SIGNATURE), validate=True).decode()
        except ValueError:
            raise refusal(path, "The signature is damaged. Send it back as it came.") from None


def sign(omitted_thinking: str) -> str:
    """Return a signature that encodes the thinking which the reply omits."""
    return SIGNATURE + base64.b64encode(omitted_thinking.encode()).decode()


class RedactedThinking(Typed):
    """Another server's encrypted thinking, which no model here can read."""

    data: str


class ToolUse(Typed):
    """A tool call of an earlier reply."""

    IGNORED = Typed.IGNORED | {"caller"}

    id: Annotated[str, Field(min_length=1)]
    name: Annotated[str, Field(min_length=1)]
    input: dict[str, Any]


class ToolResult(Typed):
    """The result of a tool call."""

    tool_use_id: Annotated[str, Field(min_length=1)]
    content: Content = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class ToolChange(Body):
    """A block in a system message that adds or removes a tool."""

    IGNORED = frozenset({"cache_control"})

    type: Literal["tool_addition", "tool_removal"]
    tool: dict[str, Any]


def read_blocks(
    content: Any, path: str, kinds: Mapping[str, type[BodyT]]
) -> Iterator[tuple[BodyT, str]]:
    """Validate and yield each block with its path. `kinds` maps the allowed types to classes."""
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise refusal(path, f"Send a string or a list of blocks, not {reprlib.repr(content)}.")
    for at, block in enumerate(content):
        where = f"{path}[{at}]"
        match block:
            case {"type": str(kind)} if kind in kinds:
                yield read_part(kinds[kind], block, where), where
            case {"type": str(kind)}:
                raise refusal(
                    where,
                    f"Blocks of type {kind[:60]!r} are not supported here. Leave it out, or send "
                    f"one of {', '.join(kinds)}.",
                )
            case _:
                raise refusal(where, "A block must be an object with a type, such as 'text'.")


def read_texts(content: Any, path: str) -> list[str]:
    return [block.text for block, _ in read_blocks(content, path, {"text": Text})]
