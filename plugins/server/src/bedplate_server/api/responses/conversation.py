"""The `Conversation` of the Responses API, which is built from items and can be truncated."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, replace

from bedplate import AsyncEngine, ChatPrompt, ContextLengthError
from bedplate_server.api.conversation import Conversation
from bedplate_server.api.handler import Json
from bedplate_server.api.responses.items import merge_fragments
from bedplate_server.api.responses.store import History


@dataclass(frozen=True, kw_only=True)
class ItemConversation(Conversation):
    """A conversation that is read from stored items, and may drop its oldest turns to fit.

    `messages` has only the instructions. `encode` reads the rest from `history`, on a thread.
    """

    history: History
    strict_if_possible: frozenset[str]
    """Functions whose schemas are enforced, although the prompt does not mark them strict."""
    room_for_reply: int | None
    """If set, old turns are dropped until the context has this many tokens left."""

    async def encode(self, engine: AsyncEngine, max_len: int | None = None) -> ChatPrompt:
        messages = self.messages + await asyncio.to_thread(
            merge_fragments, self.history.all_items()
        )
        if self.room_for_reply is None:
            prompt = await self._encode(engine, messages, max_len)
        else:
            max_prompt_len = engine.plan.max_model_len - self.room_for_reply
            prompt = await self._encode_latest(engine, messages, max_prompt_len)
        tools = tuple(
            replace(tool, is_strict=True) if tool.name in self.strict_if_possible else tool
            for tool in prompt.reply.tools
        )
        prompt.reply = replace(prompt.reply, tools=tools)
        return prompt

    async def _encode(
        self, engine: AsyncEngine, messages: list[Json], max_len: int | None = None
    ) -> ChatPrompt:
        return await Conversation.encode(replace(self, messages=messages), engine, max_len)

    async def _encode_latest(
        self, engine: AsyncEngine, messages: list[Json], max_prompt_len: int
    ) -> ChatPrompt:
        """Drop as few turns as needed. System messages and the user's last message always stay."""
        roles = [message["role"] for message in messages]
        question = max((at for at, role in enumerate(roles) if role == "user"), default=-1)
        # Cut only at the start of a turn, never between a tool call and its result.
        cuts = [0] + [
            at
            for at, role in enumerate(roles)
            if at and role == ("user" if at <= question else "assistant")
        ]

        def cut(start: int) -> list[Json]:
            return [
                message
                for at, message in enumerate(messages)
                if at >= start or at == question or roles[at] in ("system", "developer")
            ]

        # A binary search that tries the whole conversation first, since that usually fits.
        best, low, high, middle = None, 0, len(cuts) - 1, 0
        while low < high:
            try:
                prompt = await self._encode(engine, cut(cuts[middle]))
            except ContextLengthError:
                prompt = None
            if prompt is not None and len(prompt) <= max_prompt_len:
                best, high = prompt, middle
            else:
                low = middle + 1
            middle = (low + high) // 2
        return best or await self._encode(engine, cut(cuts[-1]))
