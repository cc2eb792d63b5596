"""The request body of the Responses API, and its translation to a conversation."""

from __future__ import annotations

import math
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, SkipValidation, model_validator

from bedplate_server.api.bodies import MAX_BODY_BYTES, Body, Priority
from bedplate_server.api.conversation import MAX_MESSAGES
from bedplate_server.api.errors import ApiError
from bedplate_server.api.fields import GenerationBody, NumAlternatives, SamplingFields
from bedplate_server.api.handler import Json
from bedplate_server.api.responses.conversation import ItemConversation
from bedplate_server.api.responses.items import read_item, text_fragment
from bedplate_server.api.responses.reading import read_by_type, read_object
from bedplate_server.api.responses.store import History, ResponseStore, not_stored
from bedplate_server.api.responses.tools import ToolList, ToolSet
from bedplate_server.api.sizes import walk

FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "logprobs": "top_logprobs",
    "structure": "text.format",
    "reasoning_effort": "reasoning.effort",
    "template_args": "chat_template_kwargs",
}
"""This API's names for the engine's arguments."""

# Limits on a whole conversation, which references and stored responses can make larger than the
# request's body.
_MAX_ITEMS = 2 * MAX_MESSAGES
_MAX_HISTORY_BYTES = 2 * MAX_BODY_BYTES

_ALTERNATIVES = {
    "background": "Keep the connection open, and use stream=true for a long reply.",
    "context_management": "Shorten the conversation in the client, or send truncation='auto'.",
    "conversation": "Use previous_response_id, or send the whole conversation as input.",
    "max_tokens": "Use max_output_tokens.",
    "messages": "Use input.",
    "moderation": "Leave it out.",
    "prompt": "Send the prompt's text as instructions or input.",
    "reasoning_effort": "Use reasoning.effort.",
    "response_format": "Use text.format.",
}


class ResponseBody(SamplingFields):
    """A request for a response. `input_tokens` takes the same body."""

    IGNORED = (GenerationBody.IGNORED - {"metadata", "store"}) | {
        "access_programs",
        "background_options",
        "client_metadata",
        "image",
        "max_tool_calls",  # It limits only hosted tools.
        "prompt_cache_options",
        "storage_routing",
        "stream_options",
    }
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {**GenerationBody.UNSUPPORTED, "n": (1,)}

    model: str | None = None
    priority: Priority = None
    input: SkipValidation[str | list[dict[str, Any]] | None] = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    tools: ToolList = Field(default_factory=list)
    tool_choice: SkipValidation[str | dict[str, Any]] = "auto"
    parallel_tool_calls: bool = True
    text: dict[str, Any] = Field(default_factory=dict)
    reasoning: dict[str, Any] = Field(default_factory=dict)
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    top_logprobs: NumAlternatives = 0
    include: Annotated[list[str], Field(max_length=64)] = Field(default_factory=list)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Annotated[dict[str, Any], Field(max_length=64)] = Field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    thinking_token_budget: SkipValidation[int | None] = None
    cache_salt: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_with_advice(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, advice in _ALTERNATIVES.items():
            if given.get(name):
                raise ApiError(
                    f"{name} is not supported on /v1/responses. {advice}",
                    name,
                    code="unsupported_parameter",
                )
        return {name: value for name, value in given.items() if name not in _ALTERNATIVES}

    def sampling(self) -> dict[str, Any]:
        """Return the sampling fields, under the engine's names."""
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return {
            **{name: getattr(self, name) for name in SamplingFields.model_fields},
            "max_tokens": self.max_output_tokens,
            "logprobs": self.top_logprobs if wants_logprobs else None,
            "thinking_token_budget": self.thinking_token_budget,
        }


class _Reasoning(Body):
    """The `reasoning` field."""

    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "context": ("auto",),
        "experimental": ({},),
        "mode": ("standard",),
    }

    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None


class _Text(Body):
    """The `text` field."""

    IGNORED = frozenset({"verbosity"})

    format: dict[str, Any] = Field(default_factory=dict)


class _Format(Body):
    """A `text.format` of the type `text` or `json_object`."""

    type: str


class _SchemaFormat(_Format):
    """A `text.format` of the type `json_schema`."""

    name: str = "response"
    description: str | None = None
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool = False


_FORMATS: dict[str, type[_Format]] = {
    "text": _Format,
    "json_object": _Format,
    "json_schema": _SchemaFormat,
}


class ResponseRequest:
    """A fully validated request, with its references to stored responses resolved."""

    def __init__(self, body: ResponseBody, store: ResponseStore, max_model_len: int) -> None:
        self.body = body
        self.tool_set = ToolSet(body.tools)
        self._reasoning = read_object(_Reasoning, body.reasoning, "reasoning")
        self.wants_summary = bool(self._reasoning.summary or self._reasoning.generate_summary)
        given_format = read_object(_Text, body.text, "text").format
        advice = f"Send one of {', '.join(_FORMATS)}."
        self._format = read_by_type(_FORMATS, given_format, "text.format", advice, "text")
        if not all(isinstance(value, str) for value in body.metadata.values()):
            raise ApiError("metadata has a value that is not a string. Make it one.", "metadata")
        for name in ("tools", "text"):
            _check_numbers(getattr(body, name), name)
        room = body.max_output_tokens or max_model_len // 8
        instructions = [{"role": "system", "content": body.instructions}]
        self.conversation = ItemConversation(
            messages=instructions if body.instructions else [],
            history=_read_history(body, store),
            tools=self.tool_set.functions,
            strict_if_possible=frozenset(self.tool_set.strict_if_possible),
            tool_choice=self.tool_set.read_choice(body.tool_choice),
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=self._reasoning.effort,
            template_args=body.chat_template_kwargs,
            structure=self._structure(),
            room_for_reply=room if body.truncation == "auto" else None,
        )

    def _structure(self) -> Json | None:
        if isinstance(self._format, _SchemaFormat):
            return {"json": self._format.json_schema, "strict": self._format.strict}
        return {"json_object": True} if self._format.type == "json_object" else None

    def echo(self) -> Json:
        """Return the request's settings that the response repeats."""
        as_sent = (
            "instructions",
            "max_output_tokens",
            "metadata",
            "parallel_tool_calls",
            "previous_response_id",
            "temperature",
            "top_logprobs",
            "top_p",
            "truncation",
        )
        text_format = {
            "schema" if name == "json_schema" else name: value for name, value in self._format
        }
        return {
            **{name: getattr(self.body, name) for name in as_sent},
            "reasoning": {"effort": self._reasoning.effort, "summary": self._reasoning.summary},
            "text": {"format": text_format},
            "tool_choice": self.body.tool_choice,
            "tools": self.tool_set.echo,
        }


def _check_numbers(value: Any, name: str) -> None:
    """Refuse a number such as 1e999: it parses as infinity, which the response cannot repeat."""
    if any(isinstance(part, float) and math.isinf(part) for part in walk(value)):
        raise ApiError(f"{name} has a number too large for a float. Make it smaller.", name)


def _read_history(body: ResponseBody, store: ResponseStore) -> History:
    """Return the request's input items, linked to those of any previous response."""
    earlier = None
    if body.previous_response_id:
        previous = store.find(body.previous_response_id, body.cache_salt)
        if previous is None:
            raise ApiError(
                f"Previous response {not_stored(body.previous_response_id)} Send the whole "
                "conversation as input.",
                "previous_response_id",
                code="previous_response_not_found",
            )
        earlier = previous.history
    given = body.input
    if given is None and (earlier or body.instructions):
        given = []
    if isinstance(given, str):
        fragments = [text_fragment("user", given)]
    elif not isinstance(given, list) or not (given or earlier or body.instructions):
        raise ApiError("input must be a string, or a list of at least one item.", "input")
    elif len(given) > _MAX_ITEMS:
        raise _too_long()
    else:
        find_item = partial(store.find_item, cache_salt=body.cache_salt)
        fragments = [read_item(item, f"input[{at}]", find_item) for at, item in enumerate(given)]
    history = History(earlier, fragments)
    if history.num_items > _MAX_ITEMS or history.total_bytes > _MAX_HISTORY_BYTES:
        raise _too_long()
    return history


def _too_long() -> ApiError:
    return ApiError(
        f"The conversation has over {_MAX_ITEMS} items, or over {_MAX_HISTORY_BYTES >> 20} MiB. "
        "Start a new one from its latest items.",
        "input",
    )
