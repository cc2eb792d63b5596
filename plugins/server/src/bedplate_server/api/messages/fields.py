"""The request body of the Messages API, and its translation to a `Conversation`."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, SkipValidation, model_validator

from bedplate_server.api.bodies import Body, Priority
from bedplate_server.api.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation
from bedplate_server.api.messages.content import Content, refusal
from bedplate_server.api.messages.errors import no_threads
from bedplate_server.api.messages.history import Effort, History
from bedplate_server.api.messages.tools import ToolSet

_Objects = list[SkipValidation[dict[str, Any]]]


class ThinkingConfig(Body):
    """Whether the model thinks, for how many tokens, and whether the reply shows it."""

    IGNORED = frozenset({"block_binding"})

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class ToolChoice(Body):
    """Whether the model may, must or must not call a tool."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def translate(self, tool_set: ToolSet) -> str | dict[str, Any]:
        """Return the choice in the chat completions format."""
        if (self.type == "tool") != (self.name is not None):
            raise refusal("tool_choice", "Send a name if, and only if, its type is 'tool'.")
        if self.name is not None:
            tool_set.load(self.name)
            return {"type": "function", "function": {"name": self.name}}
        if self.type == "any" and not tool_set.offered():
            raise refusal("tool_choice", "Its type is 'any', but there are no tools. Send some.")
        return "required" if self.type == "any" else self.type


class OutputFormat(Body):
    """A JSON schema that the reply's text must fit."""

    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    """The reasoning effort, and the format of the reply."""

    IGNORED = frozenset({"task_budget"})

    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(Body):
    """A request for a message. `count_tokens` takes the same body, to count it as it is sent."""

    IGNORED = frozenset(
        {
            "billing_policy",
            "cache_control",
            "diagnostics",
            "fallback_credit_token",
            "fallbacks",
            "inference_geo",
            "metadata",
            "server_timeout_minutes",
            "service_tier",
            "speed",
        }
    )
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
    }

    model: str | None = None
    priority: Priority = None
    system: Content = ""
    messages: Annotated[_Objects, Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[_Objects, Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The beta API's name for `output_config.format`."""
    context_management: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    stream: bool = False

    # SamplingParams checks these.
    max_tokens: SkipValidation[int | None] = None
    stop_sequences: SkipValidation[list[str] | None] = None
    temperature: SkipValidation[float | None] = None
    top_k: SkipValidation[int | None] = None
    top_p: SkipValidation[float | None] = None
    min_p: SkipValidation[float | None] = None
    repetition_penalty: SkipValidation[float | None] = None
    presence_penalty: SkipValidation[float | None] = None
    frequency_penalty: SkipValidation[float | None] = None
    seed: SkipValidation[int | None] = None
    cache_salt: SkipValidation[str | None] = None
    extra: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_thread(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("thread") is not None:
            raise no_threads()
        return given

    def conversation(self, tool_set: ToolSet) -> Conversation:
        """Translate the request. Messages that load, add or remove tools update `tool_set`."""
        if self.output_format and self.output_config.format:
            raise refusal("output_format", "Send either this or output_config.format.")
        wanted = self.output_config.format or self.output_format
        history = History(self.system, self.messages, tool_set)
        tool_choice = self.tool_choice.translate(tool_set)
        return Conversation(
            messages=history.messages,
            tools=tool_set.offered(),
            tool_choice=tool_choice,
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self._reasoning_effort(history.effort or self.output_config.effort),
            continue_final_message=history.is_prefilled,
            template_args=self.chat_template_kwargs,
            structure={"json": wanted.json_schema, "strict": True} if wanted else None,
        )

    def sampling(self) -> dict[str, Any]:
        """Return the sampling fields, under the engine's names."""
        return {
            **{name: getattr(self, name) for name in _SAMPLING},
            "stop": self.stop_sequences,
            "thinking_token_budget": self.thinking.budget_tokens if self.thinking else None,
        }

    def field_names(self) -> dict[str, str]:
        """Return the body's names for the engine's arguments, where they differ."""
        return {
            "stop": "stop_sequences",
            "thinking_token_budget": "thinking.budget_tokens",
            "reasoning_effort": "thinking",
            "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
            "continue_final_message": "messages",
            "template_args": "chat_template_kwargs",
            "structure": "output_format" if self.output_format else "output_config.format",
        }

    def _reasoning_effort(self, effort: Effort | None) -> str | None:
        if self.thinking is None:
            return effort
        if self.thinking.type in ("disabled", "between_tools"):
            return "none"
        # Some templates think only when they are asked to.
        return effort or "medium"


_SAMPLING = (
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "cache_salt",
    "extra",
)
