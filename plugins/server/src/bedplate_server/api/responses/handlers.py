"""The handlers of `/v1/responses` and the routes under it."""

from __future__ import annotations

import itertools
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any

from pydantic_core import from_json, to_json

from bedplate import RequestError
from bedplate_server.api.backend import Backend, Services
from bedplate_server.api.block_handler import BlockHandler
from bedplate_server.api.blocks import Block, BlockEvent
from bedplate_server.api.errors import ApiError, renaming_params
from bedplate_server.api.handler import Json
from bedplate_server.api.responses.output import (
    CustomCallItem,
    FunctionCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
    new_id,
)
from bedplate_server.api.responses.request import FIELD_NAMES, ResponseBody, ResponseRequest
from bedplate_server.api.responses.store import History, ResponseStore, StoredResponse, not_stored
from bedplate_server.api.run import Run
from bedplate_server.api.truncation import MAX_PROMPT_TOKENS


def _read_request(backend: Backend, body: ResponseBody) -> ResponseRequest:
    max_model_len = backend.find_model(body.model).max_model_len
    return ResponseRequest(body, backend.services.shared(ResponseStore), max_model_len)


class ResponseHandler(BlockHandler):
    """Generates a response, whole or as events, and stores it before the client sees its end."""

    def __init__(self, backend: Backend, body: ResponseBody, defaults: Mapping[str, Any]) -> None:
        self._request = _read_request(backend, body)
        super().__init__(
            backend,
            body.model,
            self._request.conversation,
            sampling=body.sampling(),
            defaults=defaults,
            field_names=FIELD_NAMES,
            is_streamed=body.stream,
        )
        self._id = new_id("resp")
        self._created_at = int(time.time())
        self._items: list[OutputItem] = []
        self._sequence_numbers = itertools.count()

    def build_reply(self) -> Json:
        self._items = [self._make_item(block) for block in self.blocks.items]
        return self._finish()

    def opening_events(self) -> Iterable[Json]:
        response = self._response("in_progress")
        types = ("response.created", "response.in_progress")
        return self._number({"type": name, "response": response} for name in types)

    def block_events(self, event: BlockEvent) -> Iterable[Json]:
        if event.step == "start":
            self._items.append(self._make_item(event.block))
        return self._number(self._items[-1].events(event))

    def closing_events(self) -> Iterable[Json]:
        response = self._finish()
        return self._number([{"type": f"response.{response['status']}", "response": response}])

    def error_events(self, error: ApiError) -> list[Json]:
        """Return both `error` and `response.failed`, since clients differ in which they read."""
        if self._items:
            self._items[-1].block.is_cut = True
        failed = self._response("failed", error={"code": "server_error", "message": str(error)})
        return self._number(
            [
                {"type": "error", "code": error.code, "message": str(error), "param": error.param},
                {"type": "response.failed", "response": failed},
            ]
        )

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[Run]:
        """Start generating. If tools without `strict` cannot be enforced, retry unenforced."""
        conversation = self._request.conversation
        async with AsyncExitStack() as stack:
            try:
                run = await stack.enter_async_context(super()._running())
            except RequestError as error:
                if not (conversation.strict_if_possible and (error.param or "").startswith("tool")):
                    raise
                self.conversation = replace(conversation, strict_if_possible=frozenset())
                run = await stack.enter_async_context(super()._running())
            yield run

    def _number(self, events: Iterable[Json]) -> list[Json]:
        return [{**event, "sequence_number": next(self._sequence_numbers)} for event in events]

    def _make_item(self, block: Block) -> OutputItem:
        if block.kind == "text":
            return MessageItem(block, self.model.vocabulary or ())
        if block.kind == "reasoning":
            return ReasoningItem(block, self._request.wants_summary)
        target = self._request.tool_set.targets[block.name]
        return (CustomCallItem if target.is_custom else FunctionCallItem)(block, target)

    def _response(self, status: str, **fields: Any) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "completed_at": None,
            "model": self.model_name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [item.as_json() for item in self._items],
            "usage": None,
            **self._request.echo(),
            **fields,
        }

    def _finish(self) -> Json:
        """Return the final response, and store it if the request asks for that."""
        counts = self.usage
        usage = {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": counts.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": counts.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning_tokens},
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        }
        if self.blocks.ending == "length":
            details = {"reason": "max_output_tokens"}
            response = self._response("incomplete", usage=usage, incomplete_details=details)
        else:
            response = self._response("completed", usage=usage, completed_at=int(time.time()))
        # No batch line could refer to the stored id.
        is_batch = self.backend.services.group is not None
        if self._request.body.store and not is_batch:
            self._keep(response)
        return response

    def _keep(self, response: Json) -> None:
        output = {item.id: item.fragment() for item in self._items}
        history = History(self._request.conversation.history, list(output.values()))
        salt = self._request.body.cache_salt
        stored = StoredResponse(self._id, salt, to_json(response), history, output)
        self.backend.services.shared(ResponseStore).add(stored)


class InputTokensHandler:
    """Counts the tokens of the prompt that a request would have."""

    num_sequences = 1

    def __init__(self, backend: Backend, body: ResponseBody) -> None:
        self._engine = backend.engine
        self._conversation = _read_request(backend, body).conversation

    async def respond(self) -> Json:
        with renaming_params(FIELD_NAMES):
            prompt = await self._conversation.encode(self._engine, MAX_PROMPT_TOKENS)
        return {"object": "response.input_tokens", "input_tokens": len(prompt)}


async def get_response(services: Services, parameters: Mapping[str, str]) -> Json:
    if parameters.get("stream", "false") != "false":
        raise ApiError("A stored response cannot be streamed. Leave stream out.", "stream")
    response_id = parameters["response_id"]
    stored = services.shared(ResponseStore).find(response_id, parameters.get("cache_salt"))
    if stored is None:
        raise _not_found(response_id)
    response: Json = from_json(stored.body)
    return response


async def delete_response(services: Services, parameters: Mapping[str, str]) -> Json:
    response_id = parameters["response_id"]
    if not services.shared(ResponseStore).delete(response_id, parameters.get("cache_salt")):
        raise _not_found(response_id)
    return {"id": response_id, "object": "response", "deleted": True}


def _not_found(response_id: str) -> ApiError:
    message = f"Response {not_stored(response_id)}"
    return ApiError(message, "response_id", status=404, code="response_not_found")
