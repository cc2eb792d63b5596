"""Reasoning effort, continuing a message, where a reply starts, and a template from a file."""

import pytest

from bedplate import Engine, RequestError, SettingsError
from bedplate.builtin.chat.template_chat import TemplateChat
from bedplate.plugin.experimental import ChatOptions
from engine.chats import TOOLS, Chat, assistant, call, published, result, user
from support.published import template
from support.reference_device import ReferenceDevice
from support.text import load_tokenizer

QWEN, QWEN_XML, HARMONY = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "openai-gpt-oss-120b"
DEEPSEEK, GEMMA = "deepseek-ai-DeepSeek-V4", "google-gemma-4-31B-it"
HI = [user("Hi")]
LOOP = [*HI, assistant("", call("aaaaaaaa1", "Oban")), result("aaaaaaaa1", "High")]


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        (QWEN, "none", {"enable_thinking": False}),
        (GEMMA, "low", {"enable_thinking": True}),
        ("ibm-granite-granite-3.3-2B-Instruct", "high", {"thinking": True}),
        ("MiniMax-M3", "none", {"thinking_mode": "disabled"}),
        ("ByteDance-Seed-OSS", "none", {"thinking_budget": 0}),
        (HARMONY, "none", {"reasoning_effort": "low"}),
        (HARMONY, "minimal", {"reasoning_effort": "low"}),
        (HARMONY, "xhigh", {"reasoning_effort": "high"}),
        (DEEPSEEK, "low", {"thinking": True}),
        (DEEPSEEK, "xhigh", {"thinking": True, "reasoning_effort": "max"}),
        ("tencent-Hy3", "minimal", {"reasoning_effort": "low"}),
        ("tencent-Hy3", "medium", {"reasoning_effort": "high"}),
        ("Kimi-K3", "low", {"thinking_effort": "low"}),
        ("Cohere2MoE", "none", {"reasoning_effort": "none"}),
    ],
)
def test_an_effort_becomes_the_templates_variables(name, effort, variables):
    chat = published(name)
    prompt = chat.ids(HI, reasoning_effort=effort)
    assert prompt == chat.their_ids(HI, **variables) != chat.their_ids(HI)
    assert prompt.may_reason == (effort != "none")


@pytest.mark.parametrize(
    ("name", "effort", "args"),
    [
        (QWEN_XML, "none", {"enable_thinking": True}),
        (DEEPSEEK, "high", {"enable_thinking": False}),
        (HARMONY, "none", {"reasoning_effort": "high"}),
    ],
)
def test_template_args_win_over_an_effort(name, effort, args):
    prompt = published(name).ids(HI, reasoning_effort=effort, template_args=args)
    assert prompt == published(name).their_ids(HI, **args)
    assert prompt.may_reason


@pytest.mark.parametrize(
    ("name", "messages", "effort", "start"),
    [
        (QWEN, HI, None, "start"),
        (QWEN, HI, "none", "content"),
        (QWEN_XML, HI, None, "reasoning"),
        (QWEN_XML, LOOP, None, "reasoning"),
        (QWEN_XML, LOOP, "none", "content"),
        ("GLM-4.7-Flash", HI, "none", "content"),
        (HARMONY, HI, None, "start"),
        (HARMONY, LOOP, None, "start"),
        (GEMMA, HI, None, "content"),
        (GEMMA, HI, "high", "start"),
        (GEMMA, LOOP, "high", "start"),
        ("Qwen-Qwen2.5-7B-Instruct", HI, None, "start"),
    ],
)
def test_the_reply_starts_where_the_prompt_leaves_off(name, messages, effort, start):
    prompt = published(name).ids(messages, tools=TOOLS, reasoning_effort=effort)
    assert prompt.reply.start == start


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("text", ["<think>", "Explain <think>\n", "Explain </think>"])
def test_a_users_text_does_not_move_the_start(text, has_tokens):
    source = "{% for m in messages %}{{ m.content }}{% endfor %}{{ '<think></think>'[:size] }}"
    chat = Chat(source, has_tokens=has_tokens)
    starts = [chat.ids([user(text)], template_args={"size": n}).reply.start for n in (0, 7, 15)]
    assert starts == ["start", "reasoning", "content"]


@pytest.mark.parametrize(
    "options",
    [
        {"continue_final_message": True},
        {"template_args": {"continue_final_message": True, "add_generation_prompt": True}},
    ],
    ids=["keyword", "template_args"],
)
@pytest.mark.parametrize(
    "content", ["It is ", "", [{"type": "text", "text": "It"}, {"type": "text", "text": " is"}]]
)
@pytest.mark.parametrize("name", [QWEN_XML, "GLM-4.6"])
def test_a_continued_message_matches_transformers(name, content, options):
    chat, messages = published(name), [*HI, assistant(content, reasoning_content="Hm")]
    prompt = chat.ids(messages, **options)
    assert prompt == chat.their_ids(
        messages, add_generation_prompt=False, continue_final_message=True
    )
    assert prompt.reply.start == "content"


@pytest.mark.parametrize(
    ("name", "content", "start"),
    [
        ("HuggingFaceTB-SmolLM3-3B", "<think>\nFirst", "reasoning"),
        ("HuggingFaceTB-SmolLM3-3B", "<think>\nFirst</think>So", "content"),
        ("NVIDIA-Nemotron-Nano-v2", "First", "reasoning"),
        (HARMONY, "So", "content"),
        ("Qwen-Qwen2.5-7B-Instruct", "So", "content"),
    ],
)
def test_a_continued_message_may_be_inside_its_reasoning(name, content, start):
    prompt = published(name).ids([*HI, assistant(content)], continue_final_message=True)
    assert prompt.reply.start == start


@pytest.mark.parametrize("messages", [HI, LOOP, LOOP[:2]], ids=["user", "result", "call"])
def test_only_an_assistants_text_can_be_continued(messages):
    with pytest.raises(RequestError, match="last message that is the assistant's") as caught:
        published(QWEN).ids(messages, continue_final_message=True)
    assert caught.value.param == "continue_final_message"


@pytest.mark.parametrize("saved_as", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_a_file_replaces_the_checkpoints_template(tmp_path, saved_as):
    chat, path = published(QWEN), tmp_path / "mine.jinja"
    path.write_text(template(QWEN_XML), **{"encoding": "utf-8"} | saved_as)
    encoder = TemplateChat(chat.folder, load_tokenizer(chat.folder).loaded, (), path)
    ours = encoder.encode(LOOP, ChatOptions(tools=TOOLS), 8192)
    assert ours == chat.their_ids(LOOP, tools=TOOLS, chat_template=template(QWEN_XML))


@pytest.mark.parametrize(
    ("name", "data", "complaint"),
    [
        ("missing.jinja", None, "No such file"),
        (".", None, "Is a directory"),
        ("a.jinja", b"\xef\xbb\xbf\r\n", "is empty"),
        ("a.jinja", b"{{ messages }}\n{% if %}", "broken at line 2"),
        ("a.jinja", b"{{ messages | banana }}", "banana"),
        ("a.jinja", "{{ messages }}".encode("utf-16"), "not UTF-8"),
        ("a.txt", b"You are a pirate.", "never reads `messages`"),
        ("a.json", b'{"chat_template": "{{ messages[\\"x\\"] }}"}', "is a JSON file"),
    ],
)
def test_a_bad_file_stops_the_start(tiny, tmp_path, name, data, complaint):
    if data:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(SettingsError, match=complaint) as caught:
        Engine(tiny, plugins=[ReferenceDevice()], chat_template=tmp_path / name)
    assert str(tmp_path / name) in str(caught.value)
