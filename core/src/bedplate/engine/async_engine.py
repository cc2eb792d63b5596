"""`AsyncEngine` and `AsyncStream`: the API for asyncio."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from bedplate.checkpoint.adapters import AdapterPaths
from bedplate.engine import commands
from bedplate.engine.base import BaseEngine, BaseStream
from bedplate.engine.embedding import as_matrix
from bedplate.engine.generation import Generation
from bedplate.engine.inputs import Params, Prompt
from bedplate.engine.outputs import Classification, Delta, Memory, Output
from bedplate.engine.request import Request, RequestOutput
from bedplate.plugin import Progress, SamplingParams
from bedplate.plugin.experimental.chat import ChatKeywords, ChatOptions, Conversation, Tools
from bedplate.plugin.reply import ChatPrompt

if TYPE_CHECKING:
    from torch import Tensor


class AsyncEngine(BaseEngine):
    """`Engine` for asyncio, with the same arguments and results. Cancelling a call aborts it.

    Text is tokenized in the event loop's executor; a request that waits or runs takes no thread.
    The constructor blocks while the model loads, so inside an event loop await `start` instead.
    """

    @classmethod
    async def start(
        cls,
        model: str | os.PathLike[str],
        *,
        plugins: Sequence[object] = (),
        options: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
        **settings: Any,
    ) -> Self:
        """Load the model without blocking the event loop. Cancelling it cancels the loading."""
        cancelled = threading.Event()
        report = commands.cancellable(progress, cancelled.is_set)
        load = partial(cls, model, plugins=plugins, options=options, progress=report, **settings)
        loading = asyncio.get_running_loop().run_in_executor(None, load)
        try:
            return await asyncio.shield(loading)
        except asyncio.CancelledError:
            cancelled.set()
            await asyncio.wait([loading])
            if not loading.exception():
                await loading.result().close()
            raise

    async def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None
    ) -> list[Output]:
        """Return an output for each prompt, in order."""
        return await self._run(
            await asyncio.to_thread(self._ready_inputs.generations, prompts, params)
        )

    async def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Tools | None = None,
        template_args: Mapping[str, Any] | None = None,
        **keywords: Unpack[ChatKeywords],
    ) -> list[Output]:
        """Return the assistant's next turn in one conversation, or in each of a list of them."""
        options = ChatOptions(tools=tools, template_args=template_args, **keywords)
        return await self._run(
            await asyncio.to_thread(self._ready_inputs.chats, messages, params, options)
        )

    async def chat_prompt(
        self,
        messages: Conversation,
        *,
        tools: Tools | None = None,
        template_args: Mapping[str, Any] | None = None,
        max_len: int | None = None,
        **keywords: Unpack[ChatKeywords],
    ) -> ChatPrompt:
        """Return the prompt that `chat` would run."""
        options = ChatOptions(tools=tools, template_args=template_args, **keywords)
        return await asyncio.to_thread(self._inputs.chat_prompt, messages, options, max_len)

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, group: object = None
    ) -> AsyncStream:
        """Return one request's tokens as they come. Await it or enter it to check it at once.

        Streams that are given the same `group` object take their turns as one caller.
        """
        return AsyncStream(self, lambda: self._ready_inputs.streamed(prompt, params, group))

    async def logits(
        self, prompt: Prompt, *, cache_salt: str | None = None, adapter: str | None = None
    ) -> Tensor:
        """Return the logits after each token: float32, `[tokens, vocab]`, on the host."""
        import torch

        (logits,) = await self._run(
            [await asyncio.to_thread(self._ready_inputs.logits, prompt, cache_salt, adapter)]
        )
        return torch.from_numpy(logits)

    async def embed(
        self,
        inputs: Prompt | Sequence[Prompt],
        *,
        truncate: bool | int = False,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Tensor:
        """Return a vector for one input or each of a list: float32, `[inputs, size]`."""
        prepare = self._ready_inputs.embeddings
        requests = await asyncio.to_thread(prepare, inputs, truncate, prompt_name, dimensions)
        return as_matrix(await self._run(requests))

    async def embedding_prompts(
        self,
        inputs: Prompt | Sequence[Prompt],
        *,
        truncate: bool | int = False,
        prompt_name: str | None = None,
    ) -> list[list[int]]:
        """Return the token ids that `embed` would run."""
        prepare = self._inputs.embedding_prompts
        return await asyncio.to_thread(prepare, inputs, truncate, prompt_name)

    async def classify(
        self,
        inputs: Prompt | Sequence[Prompt],
        *,
        query: str | None = None,
        truncate: bool | int = False,
    ) -> list[Classification]:
        """Classify one input or each of a list. With `query`, each text follows it in a pair."""
        prepare = self._ready_inputs.classifications
        return await self._run(await asyncio.to_thread(prepare, inputs, query, truncate))

    async def score(
        self, query: str, texts: str | Sequence[str], *, truncate: bool | int = False
    ) -> list[float]:
        """Return a reranker's score of each text for the query. Higher is more relevant."""
        requests = await asyncio.to_thread(self._ready_inputs.scorings, query, texts, truncate)
        return [result.score for result in await self._run(requests)]

    async def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return the ids that `generate` would make of `text`."""
        return await asyncio.to_thread(self._inputs.tokenize, text, add_special_tokens)

    async def detokenize(
        self, token_ids: Sequence[int], *, skip_special_tokens: bool = False
    ) -> str:
        """Return the text of these ids."""
        return await asyncio.to_thread(self._inputs.detokenize, token_ids, skip_special_tokens)

    async def add_adapter(
        self, name: str, path: str | os.PathLike[str], *, progress: Progress | None = None
    ) -> None:
        """Read a LoRA adapter from a folder or the hub. It replaces any other of that name."""
        await asyncio.to_thread(self._add_adapter, name, path, progress)

    async def reset_encoder_cache(self) -> None:
        """Forget the rows of the images that have been encoded. Cached prompts stay."""
        await self._core.send(commands.reset_encoder_cache()).awaited_result()

    async def memory(self) -> Memory:
        """Return the device's used and free bytes, and the items of the model's budget."""
        return await self._core.send(commands.memory()).awaited_result()

    async def sleep(self, level: int = 1) -> None:
        """Let open requests finish, then free the device."""
        await self._core.send(commands.sleep(level)).awaited_result()

    async def wake(
        self, tags: str | Iterable[str] | None = None, *, progress: Progress | None = None
    ) -> None:
        """Bring back "weights", "kv_cache" or, by default, both."""
        await self._core.send(commands.wake(tags, progress)).awaited_result()

    async def load(
        self,
        model: str | os.PathLike[str],
        *,
        adapters: AdapterPaths | None = None,
        options: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
        **settings: Any,
    ) -> None:
        """Let open requests finish, then serve `model`. After a failure, the present one serves."""
        cancelled = threading.Event()
        try:
            report = commands.cancellable(progress, cancelled.is_set)
            inputs = await asyncio.to_thread(
                self._prepare_load, model, adapters, options, settings, report
            )
        finally:
            cancelled.set()
        await self._core.send(commands.load(inputs, progress)).awaited_result()

    async def unload(self) -> None:
        """Let open requests finish, then drop the model."""
        await self._core.send(commands.unload()).awaited_result()

    async def restart_replicas(self) -> None:
        """Start the replicas that were lost again. The others serve meanwhile."""
        await asyncio.to_thread(self._restart_replicas)

    async def start_profile(self, folder: str | os.PathLike[str] | None = None) -> None:
        """Start recording a trace."""
        await self._core.send(commands.start_profile(folder)).awaited_result()

    async def stop_profile(self) -> Path:
        """Write the trace, and return its path."""
        return await self._core.send(commands.stop_profile()).awaited_result()

    async def save_sharded_state(
        self,
        path: str | os.PathLike[str],
        pattern: str | None = None,
        max_size: int | str | None = None,
        *,
        overwrite: bool = False,
        calibration: Prompt | Sequence[Prompt] | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Write the weights as the device holds them to a new folder."""
        await self._core.send(
            commands.save(path, pattern, max_size, overwrite, calibration, progress)
        ).awaited_result()

    async def close(self) -> None:
        """Finish the present step and free the device. Open requests raise `EngineError`."""
        self._core.stop()
        await asyncio.to_thread(self._core.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run(self, requests: Sequence[Request]) -> list[Any]:
        outputs: asyncio.Queue[RequestOutput] = asyncio.Queue()
        for request in requests:
            request.send, request.event_loop = outputs.put_nowait, asyncio.get_running_loop()
        results: dict[Request, Any] = {}
        try:
            self._core.submit(requests)
            while len(results) < len(requests):
                request, result = await outputs.get()
                if isinstance(result, Exception):
                    raise result
                results[request] = result
        except BaseException:
            self._core.abort(requests)
            raise
        return [results[request] for request in requests]


class AsyncStream(BaseStream):
    """An asynchronous iterator of `Delta`.

    The request is checked and started by the first `await`, `async with` or `async for`.
    Closing it, leaving its block, cancelling a read or dropping it aborts the request.
    """

    def __init__(self, engine: BaseEngine, prepare: Callable[[], Generation]) -> None:
        """Streams come from `AsyncEngine.stream`."""
        super().__init__(engine)
        self.prompt_token_ids: list[int] = []
        """Empty until the request is started."""
        self._prepare: Callable[[], Generation] | None = prepare
        self._outputs: asyncio.Queue[tuple[Request | None, Any]] = asyncio.Queue()

    def __await__(self) -> Generator[Any, None, Self]:
        return self._start().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if self._prepare:
            await self._start()
        try:
            delta = None if self._is_over else self._accept((await self._outputs.get())[1])
        except BaseException:
            self._abort()
            raise
        if delta is None:
            raise StopAsyncIteration
        return delta

    async def aclose(self) -> None:
        """Abort the request if it is unfinished, and end the iteration."""
        self._abort()
        self._outputs.put_nowait((None, None))  # for a reader that is waiting

    async def __aenter__(self) -> Self:
        return await self._start()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _start(self) -> Self:
        prepare, self._prepare = self._prepare, None
        if prepare is None or self._is_over:
            return self
        try:
            request = await asyncio.to_thread(prepare)
            self.prompt_token_ids = list(request.prompt)
            request.send, request.event_loop = self._outputs.put_nowait, asyncio.get_running_loop()
            if not self._is_over:
                self._request = request
                self._core.submit([request])
        except BaseException:
            await self.aclose()
            raise
        return self
