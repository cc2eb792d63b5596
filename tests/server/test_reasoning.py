"""Reasoning on /v1/chat/completions. `turn` also checks that a stream adds up to the same."""

import json

import pytest
from openai.types.chat import completion_create_params

from bedplate_server.api.chat_fields import ChatBody
from server.serving import CHAT, HI, closed_object

THINKS = "<think>\nLet me see.\n</think>\n\nYes."


def test_reasoning_comes_apart_from_the_content(qwen3_server, qwen35_server):
    expected = ("Let me see.", "Yes.", [], "stop")
    assert qwen3_server.turn(THINKS) == expected
    assert qwen35_server.turn(THINKS.removeprefix("<think>\n")) == expected


def test_a_grammar_starts_after_reasoning_that_the_template_opened(qwen35_server):
    schema = {"name": "it", "schema": closed_object(sure={"const": True})}
    wanted = {"type": "json_schema", "json_schema": schema}
    turn = qwen35_server.turn("Let me see.\n</think>\n\nYes.", response_format=wanted)
    assert (turn.reasoning, json.loads(turn.content)) == ("Let me see.", {"sure": True})


def test_usage_counts_the_reasoning_of_every_choice(qwen35_server):
    thought = "Let me see.</think>"
    count = qwen35_server.post("/tokenize", prompt=thought, add_special_tokens=False).json()[
        "count"
    ]
    fields = {"n": 2, "seed": qwen35_server.script(f"{thought}Yes.")}
    *_, last = qwen35_server.streamed_chat(**fields, stream_options={"include_usage": True})
    for usage in (qwen35_server.chat(**fields).usage, last.usage):
        assert usage.completion_tokens_details.reasoning_tokens == 2 * count
        assert usage.completion_tokens > 2 * count


def test_reasoning_that_the_limit_cuts_is_no_content(qwen35_server):
    assert qwen35_server.turn("zzzzzzzz", max_tokens=3) == ("zzz", "", [], "length")


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": {"reasoning_effort": "none"}},
    ],
    ids=str,
)
def test_reasoning_can_be_turned_off(qwen35_server, fields):
    assert qwen35_server.prompt(**fields).endswith("<think>\n\n</think>\n\n")
    assert qwen35_server.turn("Yes.", **fields) == ("", "Yes.", [], "stop")


@pytest.mark.parametrize(
    ("path", "field"), [("/v1/responses", "input"), ("/v1/messages", "messages")]
)
def test_every_api_takes_no_effort_as_a_template_argument(qwen35_server, path, field):
    key = qwen35_server.dialogue("Yes.")
    body = {field: [{"role": "user", "content": key}]}
    reply = qwen35_server.post(path, **body, chat_template_kwargs={"reasoning_effort": "none"})
    assert reply.is_success
    assert qwen35_server.prompts(key)[0].endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize("fields", [{"thinking_token_budget": 3}, {"reasoning": {"max_tokens": 3}}])
def test_a_budget_ends_the_reasoning(qwen35_server, fields):
    turn = qwen35_server.turn("zzzzzzzz", guided_choice=["Yes."], **fields)
    assert turn == ("zzz", "Yes.", [], "stop")


@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_reasoning_can_be_left_out_of_the_reply(qwen3_server, fields):
    assert qwen3_server.turn(THINKS, **fields) == ("", "Yes.", [], "stop")


@pytest.mark.parametrize(
    "fields",
    [
        {"continue_final_message": True},
        {"continue_final_message": True, "add_generation_prompt": False},
        {"chat_template_kwargs": {"continue_final_message": True}},
    ],
    ids=str,
)
def test_a_final_message_is_continued(qwen35_server, fields):
    messages = [*HI, {"role": "assistant", "content": "One, two,"}]
    assert qwen35_server.prompt(messages, **fields).endswith("One, two,")
    assert qwen35_server.turn(" three", messages, **fields) == ("", " three", [], "stop")


@pytest.mark.parametrize(
    ("side", "parts"), [("left", ("Hm.", "Yes.")), ("right", ("", "Hm.</think>Yes."))]
)
def test_a_truncated_chat_is_read_from_where_its_prompt_ends(qwen35_server, side, parts):
    fields = {"truncate_prompt_tokens": 4, "truncation_side": side}
    assert qwen35_server.turn("Hm.</think>Yes.", **fields)[:2] == parts
    assert qwen35_server.chat(**fields, max_tokens=1).usage.prompt_tokens == 4


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"reasoning_effort": "hard"}, "reasoning_effort"),
        ({"reasoning": {"effort": "hard"}}, "reasoning_effort"),
        ({"reasoning_effort": "high", "reasoning": {"enabled": False}}, "reasoning"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"reasoning": {"max_tokens": -2}}, "reasoning.max_tokens"),
    ],
)
def test_mistakes(qwen35_server, fields, param):
    assert qwen35_server.refuse(CHAT, messages=HI, **fields)["param"] == param


def test_no_field_of_the_openai_client_is_unknown():
    sent = completion_create_params.CompletionCreateParamsStreaming.__annotations__.keys()
    assert sent <= {*ChatBody.model_fields, *ChatBody.IGNORED, *ChatBody.UNSUPPORTED}
