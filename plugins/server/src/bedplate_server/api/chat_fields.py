"""The request body of `/v1/chat/completions`. `/tokenize` shares its conversation fields."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from bedplate_server.api.bodies import Body, read_body
from bedplate_server.api.conversation import MAX_TOOLS, Conversation
from bedplate_server.api.errors import ApiError
from bedplate_server.api.fields import GenerationBody, NumAlternatives


class Function(Body):
    """A function that the model may call."""

    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False


class Tool(Body):
    """An entry of `tools`."""

    IGNORED = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function


class _ToolsField(Body):
    """Validates `tools` separately, so that the request's own copy stays as it was sent."""

    tools: list[Tool]


class Reasoning(Body):
    """Reasoning options in OpenRouter's format. OpenAI and vLLM have them as top-level fields."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    exclude: bool = False


class ConversationFields(Body):
    """The fields that make up a chat prompt.

    Messages and tools reach the engine exactly as sent, since a chat template may print them.
    """

    messages: SkipValidation[list[dict[str, Any]] | None] = None
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)] = Field(
        default_factory=list
    )
    tool_choice: SkipValidation[str | dict[str, Any]] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def conversation(self, structure: dict[str, Any] | None = None) -> Conversation:
        """Check the tools and return the conversation. Its reply must match any `structure`."""
        for at, tool in enumerate(self.tools):
            if isinstance(kind := tool.get("type"), str) and kind != "function":
                raise ApiError(
                    f"Tools of type {kind[:40]!r} are not supported. Send a function.",
                    f"tools[{at}].type",
                    code="unsupported_value",
                )
        read_body(_ToolsField, {"tools": self.tools})
        args = dict(self.chat_template_kwargs)
        if self.add_generation_prompt is not None:
            args.setdefault("add_generation_prompt", self.add_generation_prompt)
        return Conversation(
            messages=self.messages or [],
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self._effort(),
            continue_final_message=self.continue_final_message,
            template_args=args,
            structure=structure,
        )

    def _effort(self) -> str | None:
        """Return the reasoning effort, which any of three fields may set."""
        reasoning = self.reasoning
        off = "none" if reasoning.enabled is False else None
        efforts = {self.reasoning_effort, reasoning.effort, off} - {None}
        if len(efforts) > 1:
            raise ApiError(
                "reasoning_effort, reasoning.effort and reasoning.enabled disagree. Send only one.",
                "reasoning",
            )
        return efforts.pop() if efforts else "medium" if reasoning.enabled else None


class ChatBody(GenerationBody, ConversationFields):
    """A request for a chat completion."""

    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        **GenerationBody.UNSUPPORTED,
        "add_special_tokens": (False,),
        "audio": (),
        "chat_template": (),
        "documents": ([],),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    messages: SkipValidation[list[dict[str, Any]]]
    logprobs: bool = False
    top_logprobs: NumAlternatives = 0
    thinking_token_budget: SkipValidation[int | None] = None
    include_reasoning: bool = True

    def sampling(self) -> dict[str, Any]:
        budget = self.thinking_token_budget
        budget = self.reasoning.max_tokens if budget is None else budget
        return {**super().sampling(), "thinking_token_budget": budget}
