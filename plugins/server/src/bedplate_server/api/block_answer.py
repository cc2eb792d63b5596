"""The base of the APIs that present a conversation's reply as a sequence of blocks."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from bedplate_server.api.answer import GenerationAnswer, Json
from bedplate_server.api.backend import Backend
from bedplate_server.api.blocks import BlockEvent, Blocks
from bedplate_server.api.conversation import Conversation
from bedplate_server.api.run import Run, Usage
from bedplate_server.api.sampling import make_sampling_params


class BlockAnswer(GenerationAnswer):
    """Runs a conversation. A subclass writes the blocks in its API's form."""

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
        with self.explaining_errors():
            # These APIs have one reply, whatever a batch's default is.
            self.params = make_sampling_params(
                {**sampling, "n": 1}, defaults, conversation.structure
            )
        self.blocks = Blocks(self.model.vocabulary or ())
        self.usage = Usage()
        """It has the prompt's tokens once the request has started, and the rest at the end."""

    async def whole(self) -> Json:
        async with self._running() as run:
            while news := await run.take():
                for _, delta in news:
                    for _ in self.blocks.add(delta):
                        pass
        return self.whole_reply()

    async def chunks(self) -> AsyncGenerator[list[Json]]:
        async with self._running() as run:
            yield []
            yield list(self.opening_events())
            while news := await run.take():
                yield [
                    event
                    for _, delta in news
                    for step in self.blocks.add(delta)
                    for event in self.block_events(step)
                ]
        yield list(self.closing_events())

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[Run]:
        with self.explaining_errors():
            prompt = await self.conversation.encode(self.backend.engine)
            async with Run(self.backend, self.model, [prompt], self.params) as run:
                self.usage = run.usage()
                yield run
                self.usage = run.usage()

    @abstractmethod
    def whole_reply(self) -> Json:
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
