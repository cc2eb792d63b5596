"""Real clients finish a loop of two tool calls through `/v1/responses`."""

import asyncio
import enum
import json
from typing import Annotated, Literal

import openai
import pytest
from pydantic import BaseModel, Field

from server.responses import outline, result_of, streamed
from server.serving import NAME, PATIENCE_S, xml_call
from server.zod_schemas import ZOD_3, ZOD_4

both_ways = pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])


class Unit(enum.Enum):
    METRES = "m"
    FEET = "ft"


class Harbour(BaseModel):
    kind: Literal["harbour"]
    name: str


class Position(BaseModel):
    kind: Literal["position"]
    degrees: Annotated[list[float], Field(min_length=2, max_length=2)]


class Tide(BaseModel):
    """When the tide is high."""

    place: Harbour | Position
    unit: Unit
    days: Annotated[int, Field(ge=1, le=7)] | None


class Advice(BaseModel):
    sail: bool
    hour: int


FIRST = {"place": {"kind": "harbour", "name": "Oban"}, "unit": "m", "days": 2}
SECOND = {"place": {"kind": "position", "degrees": [56.4, -5.5]}, "unit": "ft", "days": None}
ADVICE = Advice(sail=True, hour=12)


class Voyage:
    """A model that calls `tide` twice and then advises, and the tool that it calls."""

    def __init__(self, server):
        self.server, self.calls = server, []
        self.question = server.dialogue(
            f"First Oban.\n</think>\n\n{xml_call('tide', **FIRST)}",
            f"Then the sound.\n</think>\n\n{xml_call('tide', **SECOND)}",
            f"Enough.\n</think>\n\n{ADVICE.model_dump_json()}",
        )

        def tide(place: Harbour | Position, unit: Unit, days: int | None) -> str:
            """When the tide is high."""
            self.calls.append(Tide(place=place, unit=unit, days=days))
            return f"High at noon, {self.question}"

        self.tide = tide

    def check(self, answer):
        assert (Advice.model_validate_json(answer) if isinstance(answer, str) else answer) == ADVICE
        assert self.calls == [Tide(**FIRST), Tide(**SECOND)]
        *earlier, prompt = self.server.prompts(self.question)
        assert len(earlier) == 2
        for thought, arguments in (("First Oban.", FIRST), ("Then the sound.", SECOND)):
            call = xml_call("tide", place=arguments["place"]).partition("</parameter>")[0]
            assert f"<think>\n{thought}\n</think>\n\n{call}" in prompt

    def async_client(self):
        return openai.AsyncOpenAI(
            base_url=f"{self.server.url}/v1",
            api_key="unused",
            max_retries=0,
            timeout=PATIENCE_S,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
        )


@pytest.fixture
def voyage(qwen35_server, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    return Voyage(qwen35_server)


def _create(responses, **fields):
    tool = {"type": "function", "name": "tide", "parameters": Tide.model_json_schema()}
    return responses.create(tools=[tool], **fields)


def _parse(responses, **fields):
    tools = [openai.pydantic_function_tool(Tide, name="tide")]
    return responses.parse(tools=tools, text_format=Advice, **fields)


def _stream(responses, **fields):
    tools = [openai.pydantic_function_tool(Tide, name="tide")]
    with responses.stream(tools=tools, text_format=Advice, **fields) as events:
        return events.get_final_response()


@pytest.mark.parametrize("is_stored", [False, True], ids=["history", "previous_response_id"])
@pytest.mark.parametrize("send", [_create, _parse, _stream])
def test_openai(voyage, send, is_stored):
    items, fields = [{"role": "user", "content": voyage.question}], {"store": is_stored}
    for _ in range(3):
        response = send(voyage.server.client.responses, model=NAME, input=items, **fields)
        results = [
            result_of(call.to_dict(), voyage.tide(**json.loads(call.arguments)))
            for call in response.output
            if call.type == "function_call"
        ]
        if is_stored:
            items, fields = results, {"previous_response_id": response.id}
        else:
            items += response.output + results
    voyage.check(response.output_text if send is _create else response.output_parsed)


@both_ways
@pytest.mark.parametrize("output_type", [None, Advice], ids=["text", "typed"])
def test_the_agents_sdk(voyage, is_streamed, output_type):
    import agents

    agents.set_tracing_disabled(True)

    async def run():
        async with voyage.async_client() as client:
            agent = agents.Agent(
                name="Pilot",
                instructions="Advise the skipper.",
                model=agents.OpenAIResponsesModel(NAME, client),
                tools=[agents.function_tool(voyage.tide)],
                output_type=output_type,
            )
            options = {"auto_previous_response_id": output_type is not None}
            if not is_streamed:
                return await agents.Runner.run(agent, voyage.question, **options)
            result = agents.Runner.run_streamed(agent, voyage.question, **options)
            async for _ in result.stream_events():
                pass
            return result

    voyage.check(asyncio.run(run()).final_output)


@both_ways
def test_pydantic_ai(voyage, is_streamed):
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def run():
        async with voyage.async_client() as client:
            model = OpenAIResponsesModel(NAME, provider=OpenAIProvider(openai_client=client))
            agent = Agent(model, tools=[voyage.tide], output_type=NativeOutput(Advice))
            if not is_streamed:
                return (await agent.run(voyage.question)).output
            async with agent.run_stream(voyage.question) as result:
                return await result.get_output()

    voyage.check(asyncio.run(run()))


@both_ways
def test_langchain(voyage, is_streamed):
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    tide = tool(voyage.tide)
    with openai.DefaultHttpxClient(trust_env=False) as http:
        model = ChatOpenAI(
            model=NAME,
            base_url=f"{voyage.server.url}/v1",
            api_key="unused",
            http_client=http,
            use_responses_api=True,
            store=False,
            streaming=is_streamed,
        ).bind_tools([tide])
        messages = [HumanMessage(voyage.question)]
        for _ in range(3):
            reply = model.invoke(messages)
            messages += [reply, *map(tide.invoke, reply.tool_calls)]
    voyage.check(str(reply.text))


@pytest.mark.parametrize("schemas", [ZOD_3, ZOD_4], ids=["zod 3", "zod 4"])
def test_all_of_zods_schemas_are_taken_with_strict_left_out(qwen35_server, schemas):
    tools = [{"type": "function", "name": name, "parameters": it} for name, it in schemas.items()]
    calls = [
        ("weather", {"city": "007", "unit": "celsius", "days": 3}),
        ("add", {"a": 1, "b": 2.5}),
    ]
    replies = (f"</think>\n\n{xml_call(name, **arguments)}" for name, arguments in calls)
    key = qwen35_server.dialogue(*replies, "</think>\n\nMild.")
    fields = {"input": key}
    for call in calls:
        response = streamed(qwen35_server, tools=tools, **fields)
        assert outline(response) == [call]
        result = result_of(response["output"][0], key)
        fields = {"input": [result], "previous_response_id": response["id"]}
    assert outline(streamed(qwen35_server, tools=tools, **fields)) == [("message", "Mild.")]
