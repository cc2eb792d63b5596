"""An agent's loop on a real model, through the `openai` client."""

from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from server.serving import NAME

TIDES = {"Oban": "06:40", "Ayr": "11:25"}


class Tide(BaseModel):
    """Give the time of today's high tide at a port."""

    port: Literal["Oban", "Ayr"]


@pytest.mark.slow
def test_two_calls_and_an_answer_that_uses_their_results(start_server):
    flags = ("--max-model-len", 1024, "--kv-cache-memory-bytes", "256MiB")
    server = start_server("HuggingFaceTB/SmolLM2-1.7B-Instruct", *flags)
    messages = []

    def ask(question, tool_choice):
        messages.append({"role": "user", "content": question})
        with server.client.chat.completions.stream(
            model=NAME,
            messages=messages,
            tools=[openai.pydantic_function_tool(Tide, name="high_tide")],
            tool_choice=tool_choice,
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=80,
        ) as stream:
            messages.append(stream.get_final_completion().choices[0].message)
        return messages[-1]

    # Its template ignores tools, so the calls have to be forced.
    for port, time in TIDES.items():
        (call,) = ask(f"When is high tide at {port}?", "required").tool_calls
        assert call.function.parsed_arguments == Tide(port=port)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": time})
    answer = ask("Tell me both times in one sentence.", "none").content
    assert all(time.lstrip("0") in answer for time in TIDES.values()), answer
