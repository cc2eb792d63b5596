"""Chats: a conversation becomes a prompt, and a reply is split into its parts as it arrives."""

from __future__ import annotations

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias, TypedDict

from bedplate.plugin.errors import RequestError
from bedplate.plugin.experimental.vision import PromptImage
from bedplate.plugin.reply import ChatPrompt, ReplyFormat, ReplySpec, ToolCall, ToolCallDelta

Conversation: TypeAlias = Sequence[Mapping[str, Any]]
Tools: TypeAlias = Sequence[Mapping[str, Any]]

_CONTINUE = "continue_final_message"


class ChatKeywords(TypedDict, total=False):
    """The keywords that `chat` and `chat_prompt` take as OpenAI's API does."""

    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    reasoning_effort: str | None
    continue_final_message: bool


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """The arguments of `chat_prompt`. Their types are checked on construction."""

    EFFORTS: ClassVar = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
    """The values of `reasoning_effort`, from the least to the most."""

    tools: Tools | None = None
    template_args: Mapping[str, Any] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    read_images: Callable[[Sequence[object]], Sequence[PromptImage]] | None = None
    """From the core. It takes all of a conversation's images, as bytes or the caller's objects."""

    def __post_init__(self) -> None:
        tools = () if self.tools is None else self.tools
        if not isinstance(tools, list | tuple) or not all(isinstance(t, Mapping) for t in tools):
            raise RequestError("tools must be a list of dicts, each a tool's JSON schema.", "tools")
        for name in ("parallel_tool_calls", _CONTINUE):
            if not isinstance(value := getattr(self, name), bool):
                raise RequestError(f"{name} is {reprlib.repr(value)}. Pass True or False.", name)
        if self.reasoning_effort not in (None, *self.EFFORTS):
            raise RequestError(
                f"reasoning_effort is {reprlib.repr(self.reasoning_effort)}. Give one of "
                f"{', '.join(self.EFFORTS)}.",
                "reasoning_effort",
            )
        _check_template_args(self.variables)

    @property
    def variables(self) -> Mapping[str, Any]:
        """The caller's variables for the template."""
        return {} if self.template_args is None else self.template_args

    @property
    def is_continued(self) -> bool:
        """Whether the reply continues the last message."""
        return self.continue_final_message or self.variables.get(_CONTINUE) is True


def _check_template_args(args: Any) -> None:
    if not isinstance(args, Mapping) or not all(isinstance(name, str) for name in args):
        raise RequestError("template_args must be a dict, by variable name.", "template_args")
    for name in ("messages", "tools"):
        if name in args:
            raise RequestError(
                f"template_args cannot set {name!r}. Pass it as its own argument.", "template_args"
            )
    if not isinstance(args.get(_CONTINUE), bool | None):
        raise RequestError(f"{_CONTINUE} in template_args must be True or False.", "template_args")


class Chat(ABC):
    """One model's chat template and reply format. Callers' threads use it concurrently."""

    reply_format: ReplyFormat | None
    """None if the model has no chat template."""

    @abstractmethod
    def encode(self, messages: Conversation, options: ChatOptions, max_len: int) -> ChatPrompt:
        """Check a caller's messages and return their prompt, or raise `RequestError`.

        The core refuses a prompt of over `max_len` tokens. Use it to give up early on a huge one.
        """

    @abstractmethod
    def reply_reader(
        self, reply: ReplySpec, *, skips_special: bool, thinking_budget: int | None
    ) -> ReplyReader | None:
        """Return a reader for one sequence, or None if all of its text is content."""


@dataclass(frozen=True, kw_only=True)
class ReplyDelta:
    """What some text added to a reply."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    is_done: bool = False
    """The reply is complete, so the sequence stops."""


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A whole reply, split into the fields of a `Completion`."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    num_reasoning_tokens: int = 0


class ReplyReader(ABC):
    """Parses one sequence's reply on the engine thread.

    For each token the core calls `forced_token`, unless a character is incomplete, then `push`
    and then `release`.
    """

    @abstractmethod
    def forced_token(self) -> int | None:
        """Return a token to generate in place of sampling one, as when a budget is spent.

        It may be asked more than once for one position.
        """

    @abstractmethod
    def push(self, token: int | None, text: str) -> None:
        """Take a generated token and its text, which a stop string may yet remove.

        The token that ends the reply is given as None.
        """

    @abstractmethod
    def release(self, size: int, *, is_last: bool, is_cut: bool) -> ReplyDelta:
        """Parse the next `size` pushed characters, which are now final.

        `is_cut` says that a limit or a stop ended the reply, and not the model.
        """

    @abstractmethod
    def result(self) -> Reply:
        """Return the finished reply, which the deltas add up to."""
