"""Every published chat template: against transformers, and on random histories."""

import json
import re
from collections import Counter
from enum import IntEnum
from itertools import count, islice
from random import Random
from typing import Any, Literal

import jinja2
import pydantic
import pytest

from bedplate import BedplateError
from engine.chats import TOOLS, assistant, call, published, result, system, user
from server.zod_schemas import ZOD_3, ZOD_4
from support.published import template, template_names

# Speech templates need functions that only llama.cpp has, and this one the codes of two languages.
UNUSABLE = re.compile(r".*-tts|google-translategemma.*")

# Each text is a word in capitals that starts with Q, and each thought one that starts with Z.
HISTORIES = {
    "question": [user("QA")],
    "talk": [system("QS"), user("QA"), assistant("QB"), user("QC")],
    "parts": [user([{"type": "text", "text": "QA"}])],
    "call": [user("QA"), assistant("", call("aaaaaaaa1", "QB")), result("aaaaaaaa1", "QC")],
    "loop": [
        *(system("QS"), user("QA"), assistant("QB", reasoning_content="ZA"), user("QC")),
        assistant("", call("aaaaaaaa1", "QD"), reasoning_content="ZB"),
        result("aaaaaaaa1", "QE"),
        assistant("", call("aaaaaaaa2", "QF", "wind"), reasoning_content="ZC"),
        result("aaaaaaaa2", "QG", "wind"),
    ],
    "parallel": [
        *(system("QS"), user("QA")),
        assistant(
            "QB", call("aaaaaaaa1", "QC"), call("aaaaaaaa2", "QD", "wind"), reasoning_content="ZA"
        ),
        *(result("aaaaaaaa1", "QE"), result("aaaaaaaa2", "QF", "wind")),
        *(assistant("QG", reasoning_content="ZB"), user("QH")),
    ],
}
PRINTED = re.compile(r"""'(?:text|port)': 'Q|"text": "Q""")


def chat_names():
    return [name for name in template_names() if not UNUSABLE.fullmatch(name)]


def words(initial, text):
    return set(re.findall(rf"{initial}[A-Z](?![A-Za-z_])", text))


def compare(name, messages):
    """Return how our prompt stands to that of transformers. It must have all of the history."""
    chat = published(name)
    tools = TOOLS if any("tool_calls" in message for message in messages) else None
    token_ids = chat.ids(messages, tools=tools, tool_choice="none")
    ours, wanted = chat.tokenizer.decode(token_ids), words("Q", json.dumps(messages))
    assert wanted <= words("Q", ours), name
    assert not PRINTED.search(ours), name
    try:
        theirs = chat.their_text(messages, tools=tools)
    except Exception:
        return "they fail"
    if PRINTED.search(theirs):
        return "they print an object"
    if not wanted <= words("Q", theirs):
        return "they lose text"
    if words("Z", theirs) < words("Z", ours):
        return "they lose reasoning"
    assert ours == theirs, name
    assert token_ids == chat.their_ids(messages, tools=tools), name
    return "equal"


OUTCOMES = ("equal", "they fail", "they print an object", "they lose text", "they lose reasoning")


@pytest.mark.parametrize(
    ("history", "counts"),
    [
        ("question", (73, 4, 0, 0, 0)),
        ("talk", (71, 6, 0, 0, 0)),
        ("parts", (30, 28, 13, 6, 0)),
        ("call", (62, 7, 0, 8, 0)),
        ("loop", (60, 6, 0, 9, 2)),
        ("parallel", (46, 11, 0, 19, 1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_prompts_equal_those_of_transformers_unless_it_loses_something(history, counts):
    found = Counter(compare(name, HISTORIES[history]) for name in chat_names())
    assert tuple(found[outcome] for outcome in OUTCOMES) == counts


@pytest.mark.slow
def test_the_unusable_templates_are_so_in_transformers_too():
    names = sorted(set(template_names()) - set(chat_names()))
    assert len(names) == 5
    for name in names:
        with pytest.raises(BedplateError):
            published(name).ids([user("Hi")])
        with pytest.raises(jinja2.TemplateError):
            published(name).their_ids([user("Hi")])


class RandomHistory:
    """A history that OpenAI's API accepts, in the spellings of several clients."""

    def __init__(self, seed):
        self.random, self.numbers, self.texts = Random(seed), count(100), []
        self.messages = [self.instruction() for _ in range(self.random.choice([0, 1, 1, 2]))]
        steps = [self.question, self.answer, self.calls] * 3 + [lambda: [self.instruction()]]
        for step in self.random.choices(steps, k=self.random.randint(0, 6)):
            self.messages += step()
        self.messages += self.random.choice(steps)()

    def text(self):
        self.texts.append(f"w{next(self.numbers)}w")
        return self.texts[-1]

    def content(self):
        if self.random.random() < 0.7:
            return self.text()
        return [{"type": "text", "text": self.text()} for _ in range(self.random.randint(1, 2))]

    def instruction(self):
        return {"role": self.random.choice(["system", "developer"]), "content": self.content()}

    def question(self):
        return [user(self.content()) | self.random.choice([{}, {}, {"name": "ann"}])]

    def extras(self):
        spellings = [
            {"reasoning_content": "hm"},
            {"reasoning": "hm", "reasoning_details": [{"type": "reasoning.text", "text": "hm"}]},
            {"thinking": "hm", "name": "agent"},
            {"annotations": [], "audio": None, "function_call": None, "tool_calls": []},
        ]
        return self.random.choice([{}, *spellings])

    def answer(self):
        said = self.random.choice(["content"] * 4 + ["refusal", None])
        message = {"role": "assistant", "content": None} | self.extras()
        return [message | ({said: self.text()} if said else {})]

    def arguments(self):
        kind = self.random.choice(["object", "text", "text", "cut", "empty"])
        if kind == "empty":
            return ""
        arguments = {"port": self.text(), "more": [1, 2.5, {"deep": True}]}
        return (
            arguments
            if kind == "object"
            else json.dumps(arguments)[: 16 if kind == "cut" else None]
        )

    def calls(self):
        message = {"role": "assistant"} | self.extras()
        message |= self.random.choice([dict, lambda: {"content": self.content()}])()
        if self.random.random() < 0.15:
            message["function_call"] = {"name": "tide", "arguments": self.arguments()}
            return [message, {"role": "function", "name": "tide", "content": self.text()}]
        ids = [f"call_{next(self.numbers):024}" for _ in range(self.random.randint(1, 3))]
        message["tool_calls"] = [
            {
                "id": id_,
                "type": "function",
                "function": {"name": "tide", "arguments": self.arguments()},
            }
            for id_ in ids
        ]
        self.random.shuffle(ids)
        results = [{"role": "tool", "tool_call_id": id_, "content": self.content()} for id_ in ids]
        return [message, *results]


@pytest.mark.parametrize("num_seeds", [16, pytest.param(100, marks=pytest.mark.slow)])
def test_no_valid_history_is_refused_or_loses_a_text(num_seeds):
    seeds = count()
    for name in chat_names():
        for seed in islice(seeds, num_seeds):
            history = RandomHistory(seed)
            prompt = published(name).text(
                history.messages,
                tools=TOOLS if seed % 4 else None,
                tool_choice="none",
                reasoning_effort=history.random.choice([None, "none", "low", "medium", "xhigh"]),
            )
            assert [text for text in history.texts if text not in prompt] == [], (name, seed)
            assert "None" not in prompt or "None" in template(name), (name, seed)


class Level(IntEnum):
    LOW, HIGH = 1, 2


class Buoy(pydantic.BaseModel):
    kind: Literal["buoy"] = "buoy"
    next: "Buoy | None" = None


class Light(pydantic.BaseModel):
    kind: Literal["light"] = "light"


class Passage(pydantic.BaseModel):
    mark: Buoy | Light = pydantic.Field(discriminator="kind")
    level: Level = Level.LOW
    knots: Literal[1, 2] = 1
    depths: dict[str, list[float]]
    position: tuple[float, float] | None = None
    anything: Any
    items: list[Any]


def test_no_schema_makes_a_template_fail():
    nullable = {"type": ["string", "null"], "enum": ["a", None], "default": None}
    schemas = [
        *(*ZOD_3.values(), *ZOD_4.values(), Passage.model_json_schema(), Buoy.model_json_schema()),
        *({}, None, {"type": "object"}, {"properties": {"anything": True, "either": nullable}}),
    ]
    functions = [{"name": f"tool{at}x", "parameters": each} for at, each in enumerate(schemas)]
    functions.append({"name": "nameonly"})
    tools = [{"type": "function", "function": function} for function in functions]
    bare = {"name": "barefunction", "description": None}
    for name in chat_names():
        prompt = published(name).text([user("Hi")], tools=[*tools, bare], tool_choice="required")
        assert [each for each in [*functions, bare] if each["name"] not in prompt] == [], name


def test_every_template_can_continue_a_message():
    messages = [user("QA"), assistant("QB"), user("QC"), assistant("QD and ")]
    num_equal = 0
    for name in chat_names():
        chat = published(name)
        ours = chat.ids(messages, continue_final_message=True)
        assert chat.tokenizer.decode(ours).rstrip().endswith("QD and"), name
        try:
            theirs = chat.their_ids(
                messages, add_generation_prompt=False, continue_final_message=True
            )
        except Exception:
            continue
        assert ours == theirs, name
        num_equal += 1
    assert num_equal == 72
