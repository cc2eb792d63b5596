"""Sends requests to `/v1/responses`, and holds the replies to the `openai` SDK's own types."""

import copy

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from server.serving import NAME, named_events, strict_json

RESPONSES = "/v1/responses"

TIDE = {
    "name": "tide",
    "description": "When the tide is high.",
    "parameters": {
        "type": "object",
        "properties": {"port": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["port"],
    },
}
WIND = {"name": "wind", "description": "How it blows.", "parameters": TIDE["parameters"]}
TOOLS = [{"type": "function", **function} for function in (TIDE, WIND)]

_EVENT = TypeAdapter(ResponseStreamEvent)
_LISTS = {"content_part": "content", "reasoning_summary_part": "summary"}
_FIELDS = {"function_call_arguments": "arguments", "custom_tool_call_input": "input"}


def whole(server, **body):
    reply = server.post(RESPONSES, **{"model": NAME, "temperature": 0, **body})
    assert reply.status_code == 200, reply.text
    response = strict_json(reply.text)
    Response.model_validate(response, strict=True)
    return response


def stream(server, **body):
    reply = server.post(RESPONSES, **{"model": NAME, "temperature": 0, "stream": True, **body})
    assert reply.status_code == 200, reply.text
    return checked_events(reply)


def checked_events(reply):
    events = named_events(reply)
    for number, event in enumerate(events):
        assert _EVENT.validate_python(event, strict=True).sequence_number == number
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert len({event["response"]["id"] for event in events if "response" in event}) == 1
    return events


def streamed(server, **body):
    """Return a stream's last response, having checked that its events add up to that."""
    _, _, *events, last = stream(server, **body)
    assert last["type"] == f"response.{last['response']['status']}"
    assert _add_up(events) == last["response"]["output"]
    return last["response"]


def _add_up(events):
    done, item = [], None
    for event in copy.deepcopy(events):
        _, name, step = event["type"].split(".")
        assert event["output_index"] == len(done)
        if name == "output_item" and step == "added":
            assert item is None
            item = event["item"]
            assert item["status"] == "in_progress"
        elif name == "output_item":
            late = {
                key: event["item"][key]
                for key in {"status", "encrypted_content"} & {*event["item"]}
            }
            assert item | late == event["item"]
            done.append(event["item"])
            item = None
        else:
            assert event["item_id"] == item["id"]
            _apply(item, name, step, event)
    assert item is None
    return done


def _apply(item, name, step, event):
    if name in _LISTS:
        parts = item[_LISTS[name]]
        if step == "added":
            parts.append(event["part"])
        assert parts[event[f"{_LISTS[name]}_index"]] == event["part"]
        return
    if name in _FIELDS:
        holder, key = item, _FIELDS[name]
    else:
        where = "summary" if "summary" in name else "content"
        holder, key = item[where][event[f"{where}_index"]], "text"
    if step == "done":
        assert holder[key] == event[key]
        assert holder.get("logprobs") == event.get("logprobs")
    else:
        holder[key] += event["delta"]
        if "logprobs" in event:
            holder["logprobs"] += event["logprobs"]


def outline(response):
    """Return each output item's type with its text, or with its name and arguments."""
    return [
        (item["type"], item["content"][0]["text"])
        if "content" in item
        else (item["name"], item.get("input") or strict_json(item["arguments"]))
        for item in response["output"]
    ]


def result_of(call, output):
    return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": output}
