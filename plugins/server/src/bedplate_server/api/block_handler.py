"""The base handler of the Responses and Messages APIs, whose replies are lists of blocks."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from bedplate import ChatPrompt
from bedplate_server.api.backend import Backend
from bedplate_server.api.blocks import BlockEvent, Blocks
from bedplate_server.api.conversation import Conversation
from bedplate_server.api.handler import GenerationHandler, Json
from bedplate_server.api.run import Run, Usage
from bedplate_server.api.sampling import make_sampling_params


class BlockHandler(GenerationHandler):
    """Generates a conversation's reply as blocks. A subclass writes them in its API's format."""

    NAMES_EVENTS = True

    def __init__(
        self,
        backend: Backend,
        model_name: str | None,
        conversation: Conversation,
        *,
        sampling: Mapping[str, Any],
        defaults: Mapping[str, Any],
        field_names: Mapping[str, str],
        is_streamed: bool,
    ) -> None:
        """`field_names` has the client's names for `Conversation`'s and `sampling`'s fields."""
        super().__init__(backend, model_name, is_streamed=is_streamed)
        self.conversation = conversation
        self.field_names |= {
            **field_names,
            "prompt": field_names.get("messages", "messages"),
            "extra": field_names.get("structure", "extra"),
        }
        with self.translating_errors():
            # These APIs have one reply, whatever a batch's default is.
            self.params = make_sampling_params(
                {**sampling, "n": 1}, defaults, conversation.structure
            )
        self.blocks = Blocks(self.model.vocabulary or ())
        self.usage = Usage()
        """Token counts. The prompt's are set when the request starts, and the rest at its end."""

    async def respond(self) -> Json:
        async with self._running() as run:
            while deltas := await run.take():
                for _, delta in deltas:
                    for _ in self.blocks.add(delta):
                        pass
        return self.build_reply()

    async def stream(self) -> AsyncGenerator[list[Json]]:
        async with self._running() as run:
            yield []
            yield list(self.opening_events())
            while deltas := await run.take():
                yield [
                    event
                    for _, delta in deltas
                    for step in self.blocks.add(delta)
                    for event in self.block_events(step)
                ]
        yield list(self.closing_events())

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[Run]:
        """Build the prompt and start generating. Updates `usage` on entry and on exit."""
        with self.translating_errors():
            prompt = await self._make_prompt()
            async with Run(self.backend, self.model, [prompt], self.params) as run:
                self.usage = run.usage()
                yield run
                self.usage = run.usage()

    async def _make_prompt(self) -> ChatPrompt:
        return await self.conversation.encode(self.backend.engine)

    @abstractmethod
    def build_reply(self) -> Json:
        """Return the reply of a request that is not streamed, once `blocks` is complete."""

    @abstractmethod
    def opening_events(self) -> Iterable[Json]:
        """Return a stream's events before its first block."""

    @abstractmethod
    def block_events(self, event: BlockEvent) -> Iterable[Json]:
        """Return the events for the start, the growth or the end of a block."""

    @abstractmethod
    def closing_events(self) -> Iterable[Json]:
        """Return a stream's events after its last block."""
