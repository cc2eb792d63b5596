"""A turn that a published template renders parses back to the same message."""

import json
from os.path import commonprefix

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from bedplate.builtin.chat.formats import FORMATS
from bedplate.builtin.chat.reply.detection import choose_format
from replies.reading import TOOLS, as_pieces, parse, spec_for, tokenizer_for
from support.published import template

QUESTION = "When is high water?"
THOUGHT, TEXT = "Oban is a port.\nSo ask.", "I will look."
FIRST = {
    "port": 'Öban "Bay"\n  <b>{x}</b> \\ 🌊',
    "code": "007",
    "days": 3,
    "metric": False,
    "more": {"list": [1.5, None, True, "a, b]"], "empty": {}},
}
CALLS = [("tide_table", FIRST), ("tide", {"port": "12"})]

# For each template: its format, and what it can write in a turn.
R, C, T, S = "reasoning", "reasoning before calls only", "text beside calls", "several calls"
TEMPLATES = {
    "Bielik-11B-v3.0-Instruct": ("hermes", R, T, S),
    "ByteDance-Seed-OSS": ("seed-oss", R, T, S),
    "Cohere2MoE": ("command-r", R, S),
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": ("command-r", C, S),
    "GLM-4.6": ("glm", R, T, S),
    "GLM-4.7-Flash": ("glm", R, T, S),
    "GigaChat3.1-10B-A1.8B": ("gigachat", T),
    "LFM3": ("qwen-xml", R, T, S),
    "MiMo-VL": ("hermes", T, S),
    "MiniMax-M1": ("minimax-m1", S),
    "MiniMax-M2": ("minimax-m2", R, T, S),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral-v11", S),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("qwen-xml", R, T, S),
    "NVIDIA-Nemotron-Nano-v2": ("nemotron", S),
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": ("hermes", S),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", S),
    "Qwen-QwQ-32B": ("hermes", T, S),
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", T, S),
    "Qwen-Qwen3-0.6B": ("hermes", R, T, S),
    "Qwen3-Coder": ("qwen-xml", T, S),
    "Qwen3.5-4B": ("qwen-xml", R, T, S),
    "Spark2.5": ("glm", R, T, S),
    "StepFun3.5-Flash": ("qwen-xml", R, T, S),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("deepseek-v3", S),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek-v3", S),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek-v3.1", T, S),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek-v3.2", R, T, S),
    "deepseek-ai-DeepSeek-V4": ("deepseek-v4", R, T, S),
    "google-gemma-4-31B-it": ("gemma-4", C, T, S),
    "ibm-granite-granite-4.0": ("hermes", T, S),
    "ibm-granite-granite-4.1": ("hermes", T, S),
    "inclusionai-ling-3.0-flash": ("glm", R, T, S),
    "llm-jp-llm-jp-4.1-8b-thinking": ("harmony", R, S),
    "meetkai-functionary-medium-v3.1": ("functionary", T, S),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama-3",),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama-3",),
    "meta-llama-Llama-3.3-70B-Instruct": ("llama-3",),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral-v13", R, T, S),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", S),
    "moonshotai-Kimi-K2": ("kimi-k2", T, S),
    "openai-gpt-oss-120b": ("harmony", R),
    "poolside-Laguna-S-2.1": ("glm", R, T, S),
    "unsloth-Apriel-1.5": ("apriel", T, S),
    "unsloth-mistral-Devstral-Small-2507": ("mistral-v13", T, S),
}
# What ends a turn where the vocabulary of these tests has no special token for it.
ENDS = ("[e~[", "<SPECIAL_12>", "</assistant>", "<end_of_sentence>", "<|START_OF_TURN_TOKEN|>")


def render(source, messages, *, add_generation_prompt=False):
    (text,), _ = render_jinja_template(
        [[{"role": "user", "content": QUESTION}, *messages]],
        tools=TOOLS,
        chat_template=source,
        add_generation_prompt=add_generation_prompt,
        bos_token="",
        eos_token="",
        enable_thinking=True,
        thinking=True,
    )
    return text[text.rindex(QUESTION) :]


def turn(name, thought, text, calls):
    message = {"role": "assistant", "content": text}
    if thought and "Ministral" in name:
        message["content"] = [
            {"type": "thinking", "thinking": thought},
            {"type": "text", "text": text},
        ]
    elif thought:
        message |= {"reasoning_content": thought, "thinking": thought}
    if calls and not text and "Distill" in name:
        message["content"] = None
    for at, (function, arguments) in enumerate(calls):
        written = json.dumps(arguments) if "Distill-Llama" in name else arguments
        call = {"name": function, "arguments": written}
        message.setdefault("tool_calls", []).append(
            {"id": f"call0000{at}", "type": "function", "function": call}
        )
    return message


def read_back(name, tokenizer, format, message):
    source = template(name)
    prompt, whole = render(source, [], add_generation_prompt=True), render(source, [message])
    opening = (format.reasoning or "\0").split("$reasoning")[0].strip()
    if prompt.rstrip().endswith(opening):  # The template opens the reasoning, or leaves it out.
        prompt = prompt.rstrip().removesuffix(opening)
    reply = whole[len(commonprefix([prompt, whole])) :]  # noqa: RUF071
    for end in ENDS:
        reply = reply.split(end)[0]
    spec = spec_for(format, tokenizer)
    return parse(spec, as_pieces(reply, spec, tokenizer), special=tokenizer.special_tokens)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_rendered_turn_parses_back(name, tmp_path):
    expected, *writes = TEMPLATES[name]
    tokenizer = tokenizer_for(tmp_path, template(name))
    format = choose_format(FORMATS, template(name), tokenizer)
    assert format.name == expected
    thinks = R in writes or C in writes
    turns = [
        (THOUGHT * thinks, TEXT * (T in writes), CALLS[: 2 if S in writes else 1]),
        (THOUGHT * thinks, "", [("tide", {})]),
        (THOUGHT * (R in writes), TEXT, []),
    ]
    if name == "NVIDIA-Nemotron-Nano-v2":
        turns.pop()  # It takes a last message without calls for reasoning that is to go on.
    for thought, text, calls in turns:
        reply = read_back(name, tokenizer, format, turn(name, thought, text, calls))
        # Templates end a turn with a line break, after the token at which a model would stop.
        assert (reply.reasoning, reply.content.rstrip(), reply.values) == (thought, text, calls)
