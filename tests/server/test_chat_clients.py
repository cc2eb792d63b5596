"""Real clients and frameworks finish a loop of two tool calls on /v1/chat/completions."""

import asyncio
import os
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from server.serving import NAME, xml_call

CALLS = [("Oban", 2), ("Ayr", 1)]
THOUGHTS = ["First Oban.", "Then Ayr.", "That is all."]

streamed_or_not = pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])


class Tide(BaseModel):
    """Give the time of high water."""

    port: Literal["Oban", "Ayr"]
    days: int = Field(ge=1, le=7)


class Verdict(BaseModel):
    sail: bool


class Loop:
    """A model that calls a tool twice and then answers, and that tool."""

    def __init__(self, server, name, answer):
        said = [*(xml_call(name, port=port, days=days) for port, days in CALLS), answer]
        replies = [f"{a}\n</think>\n\n{b}" for a, b in zip(THOUGHTS, said, strict=True)]
        self.server, self.question = server, server.dialogue(*replies)
        self.calls = []

        def tide(port: Literal["Oban", "Ayr"], days: int) -> str:
            """Give the time of high water."""
            self.calls.append((port, days))
            return f"Noon at {port}. {self.question}"

        self.tide = tide

    def check(self, *, has_reasoning):
        """The tool ran twice, and the last prompt had its results and any reasoning once each."""
        assert self.calls == CALLS
        *earlier, last = self.server.prompts(self.question)
        assert len(earlier) == 2
        assert [last.count(f"Noon at {port}") for port, _ in CALLS] == [1, 1]
        assert [last.count(thought) for thought in THOUGHTS[:2]] == [int(has_reasoning)] * 2


@pytest.fixture(autouse=True)
def _no_tracing_or_proxy(monkeypatch):
    for name in os.environ:
        if name.upper().startswith(("LANGSMITH_", "LANGCHAIN_", "OPENAI_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def run_with_client(server, work):
    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            return await work(client)

    return asyncio.run(run())


@streamed_or_not
def test_openai(qwen35_server, is_streamed):
    loop = Loop(qwen35_server, "Tide", '{"sail": true}')
    completions = qwen35_server.client.chat.completions
    messages = [{"role": "user", "content": loop.question}]
    fields = {"tools": [openai.pydantic_function_tool(Tide)], "response_format": Verdict}
    for thought in THOUGHTS:
        if is_streamed:
            with completions.stream(model=NAME, messages=messages, **fields) as stream:
                reply = stream.get_final_completion()
        else:
            reply = completions.parse(model=NAME, messages=messages, **fields)
        messages.append(message := reply.choices[0].message)
        assert message.reasoning == message.reasoning_content == thought
        for call in message.tool_calls or ():
            result = loop.tide(**dict(call.function.parsed_arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert message.parsed == Verdict(sail=True)
    loop.check(has_reasoning=True)


@streamed_or_not
def test_langchain(qwen35_server, is_streamed):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    loop = Loop(qwen35_server, "tide", "Sail.")
    tide = tool(loop.tide)
    model = ChatOpenAI(model=NAME, base_url=f"{qwen35_server.url}/v1", api_key="unused")
    model, messages = model.bind_tools([tide]), [("user", loop.question)]
    for _ in THOUGHTS:
        if is_streamed:
            first, *rest = model.stream(messages, stream_usage=True)
            message = sum(rest, first)
        else:
            message = model.invoke(messages)
        messages += [message, *map(tide.invoke, message.tool_calls)]
    assert message.content == "Sail."
    assert message.usage_metadata["output_token_details"]["reasoning"] > 0
    loop.check(has_reasoning=False)  # ChatOpenAI reads neither field.


@streamed_or_not
def test_pydantic_ai(qwen35_server, is_streamed):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    loop = Loop(qwen35_server, "tide", xml_call("final_result", sail=True))

    async def work(client):
        model = OpenAIChatModel(NAME, provider=OpenAIProvider(openai_client=client))
        agent = Agent(model, tools=[loop.tide], output_type=Verdict)
        if not is_streamed:
            result = await agent.run(loop.question)
            return result.output, result.all_messages()
        async with agent.run_stream(loop.question) as result:
            return await result.get_output(), result.all_messages()

    output, messages = run_with_client(qwen35_server, work)
    parts = [part for message in messages for part in message.parts]
    assert [part.content for part in parts if part.part_kind == "thinking"] == THOUGHTS
    assert output == Verdict(sail=True)
    loop.check(has_reasoning=True)


@streamed_or_not
def test_the_agents_sdk(qwen35_server, is_streamed):
    import agents

    agents.set_tracing_disabled(True)
    loop = Loop(qwen35_server, "tide", '{"sail": true}')

    async def work(client):
        model = agents.OpenAIChatCompletionsModel(
            NAME, client, should_replay_reasoning_content=lambda _: True
        )
        tools = [agents.function_tool(loop.tide)]
        agent = agents.Agent("pilot", model=model, tools=tools, output_type=Verdict)
        if not is_streamed:
            return await agents.Runner.run(agent, loop.question)
        result = agents.Runner.run_streamed(agent, loop.question)
        async for _ in result.stream_events():
            pass
        return result

    result = run_with_client(qwen35_server, work)
    items = [item.raw_item for item in result.new_items if item.type == "reasoning_item"]
    assert [part.text for item in items for part in item.summary] == THOUGHTS
    assert result.final_output == Verdict(sail=True)
    loop.check(has_reasoning=True)
