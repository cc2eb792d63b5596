"""The base handler of completions and chat completions, whose replies are lists of choices."""

from __future__ import annotations

import asyncio
import secrets
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any, ClassVar, Generic, TypeVar

from bedplate import Delta, Output, SamplingParams
from bedplate_server.api.backend import Backend
from bedplate_server.api.errors import ApiError
from bedplate_server.api.fields import GenerationBody
from bedplate_server.api.handler import GenerationHandler, Json
from bedplate_server.api.run import Prompt, Run, Usage
from bedplate_server.api.sampling import make_sampling_params
from bedplate_server.api.truncation import Truncation

BodyT = TypeVar("BodyT", bound=GenerationBody)


class ChoicesHandler(GenerationHandler, Generic[BodyT]):
    """Runs the prompts and wraps the choices in OpenAI's envelope, whole or as chunks.

    A subclass builds the prompts and writes each choice.
    """

    ENDS_WITH_DONE = True

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    params: SamplingParams
    default_max_tokens: int | None = None
    echoes = False
    scored: Sequence[Output] = ()
    """For each prompt, the output that holds the prompt's logprobs."""

    def __init__(self, backend: Backend, body: BodyT) -> None:
        super().__init__(backend, body.model, is_streamed=body.stream)
        self.body = body
        self.field_names["extra"], self.structure = body.structure()
        if body.max_completion_tokens is not None:
            self.field_names["max_tokens"] = "max_completion_tokens"
        self._envelope = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": self.model_name,
        }

    async def respond(self) -> Json:
        with self.translating_errors():
            async with self._make_run(await self._make_prompts()) as run:
                outputs = await run.outputs()
        # Formatting many logprobs takes seconds.
        choices = await asyncio.to_thread(self._whole_choices, outputs)
        envelope = {**self._envelope, "object": self.WHOLE_OBJECT}
        return {**envelope, "choices": choices, "usage": self._write_usage(run.usage())}

    async def stream(self) -> AsyncGenerator[list[Json]]:
        options = self.body.stream_options
        envelope: Json = {**self._envelope, "object": self.CHUNK_OBJECT}
        if options.include_usage:
            envelope["usage"] = None
        with self.translating_errors():
            async with AsyncExitStack() as runs:
                prompts = await self._make_prompts()
                run = await runs.enter_async_context(self._make_run(prompts))
                if scoring := self._make_scoring_run(prompts):
                    await runs.enter_async_context(scoring)
                yield []
                if scoring:
                    self.scored = await scoring.outputs()
                while deltas := await run.take():
                    if options.continuous_usage_stats:
                        envelope["usage"] = self._write_usage(run.usage())
                    yield [
                        {**envelope, "choices": [choice]}
                        for index, delta in deltas
                        for choice in self._chunk_choices(index, delta)
                    ]
        if options.include_usage:
            yield [{**envelope, "choices": [], "usage": self._write_usage(run.usage())}]

    @property
    def vocabulary(self) -> Sequence[bytes]:
        if self.model.vocabulary is None:
            raise ApiError("logprobs and echo need a model that has a tokenizer.", "logprobs")
        return self.model.vocabulary

    def _make_params(self, defaults: Mapping[str, Any], **own: Any) -> SamplingParams:
        with self.translating_errors():
            return make_sampling_params(self.body.sampling() | own, defaults, self.structure)

    def _write_usage(self, usage: Usage) -> Json:
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    def _plan_truncation(self) -> Truncation | None:
        """Return how to truncate prompts, if asked to. A length of -1 leaves room for the reply."""
        max_prompt_len = self.body.truncate_prompt_tokens
        if max_prompt_len is None:
            return None
        if max_prompt_len == -1:
            params, context = self.params, self.model.max_model_len
            answer_len = params.max_tokens
            if answer_len is None:
                answer_len = self.default_max_tokens or params.min_tokens or 1
            # If the reply alone would fill the context, let the engine refuse it: its error gives
            # the numbers.
            max_prompt_len = context - answer_len if answer_len < context else max(context - 1, 1)
        return Truncation(max_prompt_len, self.body.truncation_side)

    def _make_scoring_run(self, prompts: Sequence[Prompt]) -> Run | None:
        """Return an extra run for the prompts' logprobs, if a stream must start with them."""
        return None

    def _make_run(self, prompts: Sequence[Prompt]) -> Run:
        return Run(
            self.backend,
            self.model,
            prompts,
            self.params,
            self.default_max_tokens,
            echoes=self.echoes,
        )

    @abstractmethod
    async def _make_prompts(self) -> Sequence[Prompt]:
        """Return the prompts to run."""

    @abstractmethod
    def _whole_choices(self, outputs: Sequence[Output]) -> list[Json]:
        """Return the `choices` of a reply that is not streamed."""

    @abstractmethod
    def _chunk_choices(self, index: int, delta: Delta) -> Iterable[Json]:
        """Return the choices that stream one delta. Each is sent as a chunk of its own."""
