"""`Run`, which submits one request's prompts to the engine and merges their streams."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from bedplate import AsyncStream, ChatPrompt, Delta, Output, RequestError, SamplingParams
from bedplate_server.api.backend import Backend, ServedModel
from bedplate_server.api.errors import ApiError
from bedplate_server.api.metrics import RequestTimer
from bedplate_server.api.record import current_record
from bedplate_server.structured.hooks import NAME as STRUCTURED

Prompt = str | Sequence[int]

# A slow client's backlog is sent in batches, so that other requests are served in between.
_MAX_DELTAS_AT_ONCE = 128
_MAX_REPLY_ENTRIES = 2_000_000


@dataclass(frozen=True, kw_only=True)
class Usage:
    """A request's token counts."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    """How many of `prompt_tokens` came from the prefix cache."""
    reasoning_tokens: int = 0
    """How many of `completion_tokens` are reasoning."""


class Run:
    """One request's engine streams, one for each prompt, merged into a single queue of deltas.

    Entering the context checks and starts every prompt, and leaving it aborts the unfinished ones.
    Deltas are buffered as they arrive, so a client that reads slowly holds no cache blocks.
    """

    def __init__(
        self,
        backend: Backend,
        model: ServedModel,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        default_max_tokens: int | None = None,
        *,
        echoes: bool = False,
    ) -> None:
        if model.adapter:
            params = params.model_copy(update={"adapter": model.adapter})
        self._echoes = echoes
        self._reply_entries = 0
        self._prompts = prompts
        self._default_max_tokens = default_max_tokens
        self._streams: list[AsyncStream] = []
        self._backend = backend
        self._group = backend.services.group or object()
        self._model = model
        self._params = params
        # All prompts use one object, because the engine shares its tables among calls that pass the
        # same `SamplingParams`.
        self._limited_params = (
            params.model_copy(update={"max_tokens": default_max_tokens})
            if default_max_tokens
            else None
        )
        structure = params.extra.get(STRUCTURED)
        self._grammar_key = hash((repr(structure), params.cache_salt)) if structure else None
        self._record = current_record()
        self._timer = RequestTimer(backend.services.metrics, model.names[0], self._record)
        self._readers: list[asyncio.Task[None]] = []
        self._num_unfinished = len(prompts)
        self._deltas: deque[tuple[int, Delta]] = deque()
        self._has_deltas = asyncio.Event()
        self._error: Exception | None = None
        self._num_taken = 0

    async def __aenter__(self) -> Self:
        try:
            for number, prompt in enumerate(self._prompts):
                await self._start(number, prompt)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        for reader in self._readers:
            reader.cancel()
        for stream in self._streams:
            await stream.aclose()
        self._timer.end()
        # A request that also scores its prompts runs them twice.
        record, usage = self._record, self.usage()
        record.prompt_tokens = max(record.prompt_tokens or 0, usage.prompt_tokens)
        record.cached_tokens = max(record.cached_tokens or 0, usage.cached_tokens)
        record.completion_tokens = (record.completion_tokens or 0) + usage.completion_tokens

    async def take(self) -> list[tuple[int, Delta]]:
        """Wait for the next deltas, each with its choice's index. An empty list means the end."""
        if self._deltas:
            await asyncio.sleep(0)
        while not (self._deltas or self._error) and self._num_unfinished:
            self._has_deltas.clear()
            await self._has_deltas.wait()
        if self._error:
            raise self._error
        # With echo, one delta may bring a whole prompt.
        most = 1 if self._echoes else _MAX_DELTAS_AT_ONCE
        deltas = [self._deltas.popleft() for _ in range(min(len(self._deltas), most))]
        self._num_taken += sum(len(delta.token_ids) for _, delta in deltas)
        return deltas

    async def outputs(self) -> list[Output]:
        """Wait for the end, and return each prompt's output."""
        while await self.take():
            pass
        return [stream.output for stream in self._streams if stream.output]

    def usage(self) -> Usage:
        """Count the tokens taken so far. Cached and reasoning tokens are known only at the end."""
        outputs = [stream.output for stream in self._streams if stream.output]
        completions = [each for output in outputs for each in output.completions]
        return Usage(
            prompt_tokens=sum(len(stream.prompt_token_ids) for stream in self._streams),
            completion_tokens=self._num_taken,
            cached_tokens=sum(output.num_cached_tokens for output in outputs),
            reasoning_tokens=sum(each.num_reasoning_tokens for each in completions),
        )

    async def _start(self, number: int, prompt: Prompt) -> None:
        submit, key = partial(self._submit, prompt), self._grammar_key
        if isinstance(prompt, ChatPrompt) and (key is not None or prompt.reply.needs_grammar):
            # A chat's grammar also depends on its tools. Their schemas may be long, hence the
            # thread.
            key = hash((key, self._params.cache_salt, await asyncio.to_thread(repr, prompt.reply)))
        try:
            if key is None:
                stream = await submit()
            else:  # Each model compiles its own.
                key = hash((key, self._model.names[0]))
                stream = await self._backend.services.grammars.admit(key, submit)
        except RequestError as error:
            if len(self._prompts) > 1:
                error.args = (f"Prompt at index {number}: {error}",)
            raise
        self._streams.append(stream)
        self._backend.check_unchanged(self._model)
        self._check_reply_size(len(stream.prompt_token_ids))
        self._readers.append(
            asyncio.create_task(self._read_stream(number * self._params.n, stream))
        )
        self._record.readers.append(self._readers[-1])

    def _check_reply_size(self, prompt_len: int) -> None:
        """Refuse a request whose logprobs and echoes could take gigabytes.

        A single sequence is always allowed, since the context bounds its reply.
        """
        params = self._params
        alternatives = params.prompt_logprobs if params.logprobs is None else params.logprobs
        tokens = prompt_len if self._echoes else 0
        if params.logprobs is not None:
            limit = self._default_max_tokens if params.max_tokens is None else params.max_tokens
            tokens += self._model.max_model_len - prompt_len if limit is None else limit
        self._reply_entries += params.n * tokens * (1 + (alternatives or 0))
        if self._reply_entries > _MAX_REPLY_ENTRIES and len(self._prompts) * params.n > 1:
            raise ApiError(
                f"The reply could hold over {_MAX_REPLY_ENTRIES} logprobs and echoed tokens. "
                "Lower n, logprobs or max_tokens, or send fewer prompts.",
                "logprobs" if alternatives is not None else "echo",
            )

    async def _submit(self, prompt: Prompt) -> AsyncStream:
        engine = self._backend.engine
        if self._limited_params:
            try:
                return await engine.stream(prompt, self._limited_params, group=self._group)
            except RequestError as error:
                # If the default limit does not fit in the context, generate to the context's end.
                if error.param != "max_tokens":
                    raise
        return await engine.stream(prompt, self._params, group=self._group)

    async def _read_stream(self, first_choice: int, stream: AsyncStream) -> None:
        try:
            async for delta in stream:
                choice = first_choice + delta.index
                self._timer.record(choice, delta)
                self._deltas.append((choice, delta))
                self._has_deltas.set()
        except Exception as error:
            self._error = error
        self._num_unfinished -= 1
        self._has_deltas.set()
