"""How each family of models writes its reasoning and tool calls."""

from __future__ import annotations

from dataclasses import replace

from bedplate.plugin import CallSyntax, ReplyFormat

GENERIC = ReplyFormat(
    name="generic", signs=(), calls=(CallSyntax(call="<tool_call>\n$json\n</tool_call>"),)
)
"""For a template that no format fits: the way of writing calls that most models know."""


def _json_list(before: str, after: str = "") -> CallSyntax:
    return CallSyntax(around=f"{before}[$calls]{after}", call="$json", separator=", ")


_HERMES = (
    CallSyntax(call="<tool_call>\n$json\n</tool_call>"),
    _json_list("<tool_call>\n", "\n</tool_call>"),
)
_LLAMA = CallSyntax(call="$json", arguments_key="parameters", separator=None)
_FUNCTION_TAG = CallSyntax(call="<function=$name>$arguments</function>")
_MISTRAL_THINKING = "[THINK]$reasoning[/THINK]"

# DeepSeek's markers have U+FF5C for their bars, and U+2581 for their spaces.
_BAR = "\uff5c"
_DSML = f"{_BAR}DSML{_BAR}"


def _deepseek(text: str) -> str:
    return text.replace("|", _BAR).replace("_", "\u2581")


def _deepseek_calls(call: str) -> tuple[CallSyntax]:
    around = _deepseek("<|tool_calls_begin|>$calls<|tool_calls_end|>")
    call = _deepseek(f"<|tool_call_begin|>{call}<|tool_call_end|>")
    return (CallSyntax(around=around, call=call),)


def _dsml(name: str, block: str) -> ReplyFormat:
    syntax = CallSyntax(
        around=f"<{_DSML}{block}>\n$calls\n</{_DSML}{block}>",
        call=f'<{_DSML}invoke name="$name">\n$arguments</{_DSML}invoke>',
        parameter=f'<{_DSML}parameter name="$key" string="$is_string">$value</{_DSML}parameter>\n',
    )
    return ReplyFormat(name=name, signs=(_DSML, f"{block}>"), calls=(syntax,))


_NEXT_MESSAGE = "<|end|><|start|>assistant"
# A message's recipient stands before or after its channel, and its type may be marked or not.
_HARMONY_CALLS = tuple(
    CallSyntax(call=f"{header} {mark}$word<|message|>$arguments", separator=_NEXT_MESSAGE)
    for channel in ("<|channel|>commentary", "<|channel|>analysis")
    for header in (f"{channel} to=functions.$name", f" to=functions.$name{channel}")
    for mark in ("<|constrain|> ", "")
)

# The first format that fits a template is taken, so the more specific ones come first.
FORMATS = (
    ReplyFormat(
        name="harmony",
        signs=("<|channel|>analysis", "<|message|>", "functions."),
        calls=_HARMONY_CALLS,
        reasoning=f"<|channel|>analysis<|message|>$reasoning{_NEXT_MESSAGE}",
        content=(
            "<|channel|>final<|message|>$content",
            "<|channel|>final <|constrain|> $word<|message|>$content",
            f"<|channel|>commentary<|message|>$content{_NEXT_MESSAGE}",
        ),
    ),
    ReplyFormat(
        name="gemma-4",
        signs=("<|tool_call>call:",),
        calls=(CallSyntax(call="<|tool_call>call:$name$arguments<tool_call|>", quote='<|"|>'),),
        reasoning="<|channel>thought\n$reasoning\n<channel|>",
    ),
    ReplyFormat(
        name="function-gemma",
        signs=("<start_function_call>",),
        calls=(
            CallSyntax(
                call="<start_function_call>call:$name$arguments<end_function_call>",
                quote="<escape>",
            ),
        ),
    ),
    ReplyFormat(
        name="glm",
        signs=("<tool_call>", "<arg_key>"),
        calls=(
            CallSyntax(
                call="<tool_call>$name\n$arguments</tool_call>",
                parameter="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
            ),
        ),
    ),
    ReplyFormat(
        name="seed-oss",
        signs=("<seed:tool_call>",),
        calls=(
            CallSyntax(
                call="<seed:tool_call>\n<function=$name>\n$arguments</function>\n</seed:tool_call>",
                parameter="<parameter=$key>$value</parameter>\n",
            ),
        ),
        reasoning="<seed:think>$reasoning</seed:think>",
    ),
    ReplyFormat(
        name="qwen-xml",
        signs=("<tool_call>", "<function=", "<parameter="),
        calls=(
            CallSyntax(
                call="<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
                parameter="<parameter=$key>\n$value\n</parameter>\n",
            ),
        ),
    ),
    ReplyFormat(
        name="minimax-m2",
        signs=("<minimax:tool_call>",),
        calls=(
            CallSyntax(
                around="<minimax:tool_call>\n$calls\n</minimax:tool_call>",
                call='<invoke name="$name">\n$arguments</invoke>',
                parameter='<parameter name="$key">$value</parameter>\n',
            ),
        ),
    ),
    _dsml("deepseek-v3.2", "function_calls"),
    _dsml("deepseek-v4", "tool_calls"),
    ReplyFormat(
        name="deepseek-v3",
        signs=(_deepseek("<|tool_call_begin|>"), "```json"),
        calls=_deepseek_calls("function<|tool_sep|>$name\n```json\n$arguments\n```"),
    ),
    ReplyFormat(
        name="deepseek-v3.1",
        signs=(_deepseek("<|tool_call_begin|>"),),
        calls=_deepseek_calls("$name<|tool_sep|>$arguments"),
    ),
    ReplyFormat(
        name="kimi-k2",
        signs=("<|tool_calls_section_begin|>",),
        calls=(
            CallSyntax(
                around="<|tool_calls_section_begin|>$calls<|tool_calls_section_end|>",
                call="<|tool_call_begin|>functions.$name:$word<|tool_call_argument_begin|>"
                "$arguments<|tool_call_end|>",
            ),
        ),
    ),
    ReplyFormat(
        name="mistral-v11",
        signs=("[TOOL_CALLS]", "[CALL_ID]"),
        calls=(
            CallSyntax(call="[TOOL_CALLS]$name[CALL_ID]$word[ARGS]$arguments"),
            CallSyntax(call="[TOOL_CALLS]$name[ARGS]$arguments"),
        ),
        reasoning=_MISTRAL_THINKING,
    ),
    ReplyFormat(
        name="mistral-v13",
        signs=("[TOOL_CALLS]", "[ARGS]"),
        calls=(CallSyntax(call="[TOOL_CALLS]$name[ARGS]$arguments"),),
        reasoning=_MISTRAL_THINKING,
    ),
    ReplyFormat(name="mistral", signs=("[TOOL_CALLS]",), calls=(_json_list("[TOOL_CALLS] "),)),
    ReplyFormat(
        name="granite-3",
        signs=("<|start_of_role|>", "<|tool_call|>"),
        calls=(_json_list("<|tool_call|> "), _json_list("<tool_call> ")),
        content=("$content", "<response>$content</response>"),
    ),
    ReplyFormat(
        name="phi-4",
        signs=("<|tool|>", "<|/tool|>"),
        calls=(_json_list("<|tool_call|> ", " <|/tool_call|>"), _json_list("functools")),
    ),
    ReplyFormat(
        name="nemotron", signs=("<TOOLCALL>",), calls=(_json_list("<TOOLCALL>", "</TOOLCALL>"),)
    ),
    ReplyFormat(
        name="command-r",
        signs=("<|START_ACTION|>",),
        calls=(
            CallSyntax(
                around="<|START_ACTION|>[\n$calls\n]<|END_ACTION|>",
                call="$json",
                separator=",\n",
                name_key="tool_name",
                arguments_key="parameters",
            ),
        ),
        reasoning="<|START_THINKING|>$reasoning<|END_THINKING|>",
        content=(
            "<|START_RESPONSE|>$content<|END_RESPONSE|>",
            "<|START_TEXT|>$content<|END_TEXT|>",
            "$content",
        ),
    ),
    ReplyFormat(
        name="apriel",
        signs=("<tool_calls>[", "[BEGIN FINAL RESPONSE]"),
        calls=(_json_list("<tool_calls>", "</tool_calls>"),),
    ),
    ReplyFormat(
        name="minimax-m1",
        signs=("<tool_calls>", "<beginning_of_sentence>"),
        calls=(CallSyntax(around="<tool_calls>\n$calls\n</tool_calls>", call="$json"),),
    ),
    ReplyFormat(
        name="gigachat",
        signs=("<|function_call|>",),
        calls=(CallSyntax(call="<|function_call|>$json", separator=None),),
    ),
    ReplyFormat(name="firefunction", signs=("functools[",), calls=(_json_list(" functools"),)),
    ReplyFormat(name="hermes", signs=("<tool_call>", '"arguments"'), calls=_HERMES),
    ReplyFormat(name="functionary", signs=("<function=", "<|eom_id|>"), calls=(_FUNCTION_TAG,)),
    ReplyFormat(
        name="llama-3",
        signs=("ipython", '"parameters"'),
        calls=(_LLAMA, replace(_LLAMA, call="<|python_tag|>$json"), _FUNCTION_TAG),
    ),
)
