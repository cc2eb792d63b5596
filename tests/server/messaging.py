"""Requests to `/v1/messages`, whose replies are held to the `anthropic` package's own types."""

import json

import anthropic
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent
from anthropic.types.shared import ErrorResponse
from pydantic import TypeAdapter

from server.serving import NAME, PATIENCE_S, named_events, strict_json

MESSAGES, COUNT = "/v1/messages", "/v1/messages/count_tokens"

TIDE = {
    "name": "tide",
    "description": "The time of high water.",
    "input_schema": {
        "type": "object",
        "properties": {"port": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["port"],
    },
}

_MESSAGE, _EVENT = TypeAdapter(Message), TypeAdapter(RawMessageStreamEvent)
_BETA_MESSAGE, _BETA_EVENT = TypeAdapter(BetaMessage), TypeAdapter(BetaRawMessageStreamEvent)


def user(*blocks):
    return {"role": "user", "content": _content(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": _content(blocks)}


def _content(blocks):
    if len(blocks) == 1 and isinstance(blocks[0], str):
        return blocks[0]
    return [text(block) if isinstance(block, str) else block for block in blocks]


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def new_client(server, key="unused"):
    return anthropic.Anthropic(
        base_url=server.url,
        api_key=key,
        max_retries=0,
        timeout=PATIENCE_S,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    )


def send(server, path=MESSAGES, **fields):
    return server.post(path, **{"model": NAME, "max_tokens": 300, "temperature": 0, **fields})


def whole(server, **fields):
    response = send(server, **fields)
    assert response.status_code == 200, response.text
    return _checked(strict_json(response.text), _MESSAGE, _BETA_MESSAGE)


def streamed(server, **fields):
    response = send(server, stream=True, **fields)
    assert response.status_code == 200, response.text
    return [_checked(event, _EVENT, _BETA_EVENT) for event in named_events(response)]


def _checked(value, stable, beta):
    """The SDK builds its objects unchecked. Only the beta's types list every field."""
    stable.validate_python(value, strict=True)
    beta.validate_python(value, strict=True, extra="forbid")
    return value


def add_up(events):
    """Return the message that a stream's events make, which must come in the API's order."""
    start, *middle, delta, stop = events
    assert [start["type"], delta["type"]] == ["message_start", "message_delta"]
    assert stop == {"type": "message_stop"}
    assert (start["message"]["content"], start["message"]["stop_reason"]) == ([], None)
    content, block = [], None
    for event in middle:
        assert event["index"] == len(content)
        assert (block is None) == (event["type"] == "content_block_start")
        if event["type"] == "content_block_start":
            block, arguments = dict(event["content_block"]), ""
        elif event["type"] == "content_block_stop":
            content.append({**block, "input": json.loads(arguments)} if arguments else block)
            block = None
        elif event["delta"]["type"] == "input_json_delta":
            arguments += event["delta"]["partial_json"]
        else:
            key = event["delta"]["type"].removesuffix("_delta")
            block[key] += event["delta"][key]
    assert block is None
    assert prompt_len(start["message"]) == prompt_len(delta)
    rest = {key: value for key, value in delta.items() if key not in ("type", "delta")}
    return {**start["message"], "content": content, **delta["delta"], **rest}


def prompt_len(message):
    return sum(count for name, count in message["usage"].items() if name.endswith("input_tokens"))


def both(server, **fields):
    """Return the whole message, which the streamed one must equal but for ids and the cache."""

    def stable(message):
        blocks = [{**block, "id": None} for block in message["content"]]
        usage = prompt_len(message), message["usage"]["output_tokens"]
        return {**message, "id": None, "content": blocks, "usage": usage}

    message = whole(server, **fields)
    assert stable(add_up(streamed(server, **fields))) == stable(message)
    return message


def complaint(response, status=400, kind="invalid_request_error"):
    """Return the message of a refusal, which must have Anthropic's shape."""
    assert response.status_code == status, response.text
    error = ErrorResponse.model_validate_json(response.text, strict=True, extra="forbid").error
    assert error.type == kind
    return error.message
