"""Real clients of Anthropic's API finish a loop of two tool calls."""

import asyncio
from typing import Literal

import anthropic
import pytest
from pydantic import BaseModel

from server.messaging import TIDE, assistant, new_client, user
from server.serving import NAME, json_call, xml_call
from server.zod_schemas import ZOD_3, ZOD_4

streamed_or_not = pytest.mark.parametrize("stream", [False, True])


class Stay(BaseModel):
    days: int
    unit: Literal["m", "ft"] = "m"
    note: str | None = None


class Loop:
    """A model that thinks, calls `tide` twice and answers, with that tool."""

    ANSWER = "Noon in both."

    def __init__(self, server):
        self.server, self.calls = server, []
        self.key = server.dialogue(
            "First Oban.</think>" + xml_call("tide", port="Oban", stay={"days": 2}),
            "Then 7.</think>More.\n" + xml_call("tide", port="7", stay={"days": 1, "unit": "ft"}),
            f"Done.</think>{self.ANSWER}",
        )

        def tide(port: str, stay: Stay) -> str:
            """Return the time of high water."""
            self.calls.append((port, Stay.model_validate(stay)))
            return f"noon {self.key}"

        self.tide = tide

    def check(self, answer):
        assert answer == self.ANSWER
        assert self.calls == [("Oban", Stay(days=2)), ("7", Stay(days=1, unit="ft"))]
        first, _, last = self.server.prompts(self.key)
        assert last.startswith(first)
        assert all(part in last for part in ("First Oban.", "Then 7.", "More.", '"unit": "ft"'))


@pytest.fixture(autouse=True)
def _stay_on_loopback(monkeypatch):
    for name in "LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2":
        monkeypatch.setenv(name, "false")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("ANTHROPIC_PROXY", raising=False)


@pytest.fixture
def loop(qwen35_server):
    return Loop(qwen35_server)


@pytest.fixture
def client(qwen35_server):
    with new_client(qwen35_server) as client:
        yield client


def create(client, stream, **fields):
    if not stream:
        return client.messages.create(model=NAME, max_tokens=1000, **fields)
    with client.messages.stream(model=NAME, max_tokens=1000, **fields) as events:
        return events.get_final_message()


@streamed_or_not
def test_the_sdk(client, loop, stream):
    tools, messages = [anthropic.beta_tool(loop.tide).to_dict()], [user(loop.key)]
    for _ in range(2):
        message = create(client, stream, messages=messages, tools=tools)
        assert message.stop_reason == "tool_use"
        call = message.content[-1]
        result = {"type": "tool_result", "tool_use_id": call.id, "content": loop.tide(**call.input)}
        # Programs send back either the SDK's objects or their dumps.
        blocks = message.content if messages[1:] else message.model_dump()["content"]
        messages += [assistant(*blocks), user(result)]
    loop.check(create(client, stream, messages=messages, tools=tools).content[-1].text)


@streamed_or_not
def test_the_sdks_tool_runner(client, loop, stream):
    runner = client.beta.messages.tool_runner(
        model=NAME,
        max_tokens=1000,
        tools=[anthropic.beta_tool(loop.tide, strict=stream)],
        messages=[user(loop.key)],
        stream=stream,
    )
    loop.check(runner.until_done().content[-1].text)


def test_the_sdk_parses_structured_output(client, qwen35_server):
    messages = [user(qwen35_server.dialogue('Hm</think>{"days": 3, "unit": "ft"}'))]
    fields = {"messages": messages, "output_format": Stay}
    parsed = client.messages.parse(model=NAME, max_tokens=1000, **fields)
    streamed = create(client, True, **fields)
    assert parsed.parsed_output == streamed.parsed_output == Stay(days=3, unit="ft")
    for message in parsed, streamed:
        history = [*messages, assistant(*message.model_dump(warnings=False)["content"]), user("Hi")]
        assert client.messages.count_tokens(model=NAME, messages=history).input_tokens > 0


@pytest.mark.parametrize("schemas", [ZOD_3, ZOD_4], ids=["zod 3", "zod 4"])
def test_zods_schemas(client, qwen35_server, schemas):
    weather = {"city": "1066", "unit": "celsius", "days": 3}
    calls = {"weather": weather, "add": {"a": 1.5, "b": 2}, "nothing": {}}
    script = "</think>" + "\n".join(xml_call(name, **each) for name, each in calls.items())
    tools = [
        {"name": name, "input_schema": schema, "strict": name in calls}
        for name, schema in schemas.items()
    ]
    message = create(client, True, messages=[user(qwen35_server.dialogue(script))], tools=tools)
    assert {block.name: block.input for block in message.content} == calls


@streamed_or_not
def test_pydantic_ai(loop, stream):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    async def run():
        provider = AnthropicProvider(base_url=loop.server.url, api_key="unused")
        agent = Agent(AnthropicModel(NAME, provider=provider), tools=[loop.tide])
        async with agent:
            return await agent.run(loop.key, event_stream_handler=listen if stream else None)

    async def listen(context, events):
        heard.extend([event async for event in events])

    heard = []
    loop.check(asyncio.run(run()).output)
    assert bool(heard) == stream


def langchain_model(server, **fields):
    from langchain_anthropic import ChatAnthropic

    return ChatAnthropic(model=NAME, base_url=server.url, api_key="unused", max_retries=0, **fields)


@streamed_or_not
def test_langchain(loop, stream):
    from langchain_core.tools import tool

    tide, messages = tool(loop.tide), [loop.key]
    model = langchain_model(loop.server, streaming=stream).bind_tools([tide])
    for _ in range(2):
        reply = model.invoke(messages)
        messages += [reply, *map(tide.invoke, reply.tool_calls)]
    loop.check(model.invoke(messages).text)


def test_langchain_gets_no_call_to_repair_and_knows_an_overflow(qwen3_server):
    from langchain_core.exceptions import ContextOverflowError

    key = qwen3_server.dialogue(json_call("tide", port="Oban" + "7" * 200))
    model = langchain_model(qwen3_server, streaming=True, max_tokens=100).bind_tools([TIDE])
    reply = model.invoke(key)
    assert (reply.tool_calls, reply.response_metadata["stop_reason"]) == ([], "max_tokens")
    assert "Oban" in reply.text
    with pytest.raises(ContextOverflowError):
        model.invoke("7" * 20_000)
