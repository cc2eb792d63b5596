"""`Engine` and `Stream`: the blocking API."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from queue import SimpleQueue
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


class Engine(BaseEngine):
    """A model, loaded on a device. Any thread may call it, and their requests share batches.

    Invalid input raises `RequestError` before anything runs. A step that fails closes the engine:
    open and later requests raise `EngineError`, with the failure as its cause.
    """

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Output]:
        """Return an output for each prompt, in order. A prompt is text or token ids.

        Give one prompt or a list, and one `params` for all or one for each.
        """
        return self._run(self._ready_inputs.generations(prompts, params))

    def chat(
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
        return self._run(self._ready_inputs.chats(messages, params, options))

    def chat_prompt(
        self,
        messages: Conversation,
        *,
        tools: Tools | None = None,
        template_args: Mapping[str, Any] | None = None,
        max_len: int | None = None,
        **keywords: Unpack[ChatKeywords],
    ) -> ChatPrompt:
        """Return the prompt that `chat` would run. A message cannot spell a special token.

        A prompt of more than `max_len` tokens, by default the context, is refused.
        """
        options = ChatOptions(tools=tools, template_args=template_args, **keywords)
        return self._inputs.chat_prompt(messages, options, max_len)

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, group: object = None
    ) -> Stream:
        """Check and start one request, and return its tokens as they come.

        Streams that are given the same `group` object take their turns as one caller.
        """
        return Stream(self, self._ready_inputs.streamed(prompt, params, group))

    def logits(
        self, prompt: Prompt, *, cache_salt: str | None = None, adapter: str | None = None
    ) -> Tensor:
        """Return the logits after each token: float32, `[tokens, vocab]`, on the host."""
        import torch

        return torch.from_numpy(
            self._run([self._ready_inputs.logits(prompt, cache_salt, adapter)])[0]
        )

    def embed(
        self,
        inputs: Prompt | Sequence[Prompt],
        *,
        truncate: bool | int = False,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Tensor:
        """Return a vector for one input or each of a list: float32, `[inputs, size]`, on the host.

        An input that is longer than the context is refused, unless `truncate` is set: True cuts
        it to the context, and a number cuts every input to that many tokens at most.
        `prompt_name` chooses one of the model's prompts, and `dimensions` cuts the vectors.
        """
        requests = self._ready_inputs.embeddings(inputs, truncate, prompt_name, dimensions)
        return as_matrix(self._run(requests))

    def embedding_prompts(
        self,
        inputs: Prompt | Sequence[Prompt],
        *,
        truncate: bool | int = False,
        prompt_name: str | None = None,
    ) -> list[list[int]]:
        """Return the token ids that `embed` would run."""
        return self._inputs.embedding_prompts(inputs, truncate, prompt_name)

    def classify(
        self,
        inputs: Prompt | Sequence[Prompt],
        *,
        query: str | None = None,
        truncate: bool | int = False,
    ) -> list[Classification]:
        """Classify one input or each of a list. With `query`, each text follows it in a pair."""
        return self._run(self._ready_inputs.classifications(inputs, query, truncate))

    def score(
        self, query: str, texts: str | Sequence[str], *, truncate: bool | int = False
    ) -> list[float]:
        """Return a reranker's score of each text for the query. Higher is more relevant."""
        results = self._run(self._ready_inputs.scorings(query, texts, truncate))
        return [result.score for result in results]

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return the ids that `generate` would make of `text`."""
        return self._inputs.tokenize(text, add_special_tokens)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """Return the text of these ids."""
        return self._inputs.detokenize(token_ids, skip_special_tokens)

    def add_adapter(
        self, name: str, path: str | os.PathLike[str], *, progress: Progress | None = None
    ) -> None:
        """Read a LoRA adapter from a folder or the hub. It replaces any other of that name."""
        self._add_adapter(name, path, progress)

    def reset_encoder_cache(self) -> None:
        """Forget the rows of the images that have been encoded. Cached prompts stay."""
        self._core.send(commands.reset_encoder_cache()).result()

    def memory(self) -> Memory:
        """Return the device's used and free bytes, and the items of the model's budget."""
        return self._core.send(commands.memory()).result()

    def sleep(self, level: int = 1) -> None:
        """Let open requests finish, then free the device.

        Level 1 keeps the weights on the host. Level 2 drops them, and `wake` reads them again.
        """
        self._core.send(commands.sleep(level)).result()

    def wake(
        self, tags: str | Iterable[str] | None = None, *, progress: Progress | None = None
    ) -> None:
        """Bring back "weights", "kv_cache" or, by default, both. Requests need both."""
        self._core.send(commands.wake(tags, progress)).result()

    def load(
        self,
        model: str | os.PathLike[str],
        *,
        adapters: AdapterPaths | None = None,
        options: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
        **settings: Any,
    ) -> None:
        """Let open requests finish, then serve `model`. After a failure, the present one serves.

        `settings` go on top of those that the engine was created with; None clears one. Its
        adapters are `adapters` or, for the model that it was created with, those that it had then.
        `options` change those of the present model, where a plugin allows that.
        """
        inputs = self._prepare_load(model, adapters, options, settings, progress)
        self._core.send(commands.load(inputs, progress)).result()

    def unload(self) -> None:
        """Let open requests finish, then drop the model. The engine keeps its device."""
        self._core.send(commands.unload()).result()

    def restart_replicas(self) -> None:
        """Start the replicas that were lost again. The others serve meanwhile."""
        self._restart_replicas()

    def start_profile(self, folder: str | os.PathLike[str] | None = None) -> None:
        """Start recording a trace, for this folder or else that of the setting `profile_dir`."""
        self._core.send(commands.start_profile(folder)).result()

    def stop_profile(self) -> Path:
        """Write the trace, which Perfetto opens, and return its path."""
        return self._core.send(commands.stop_profile()).result()

    def save_sharded_state(
        self,
        path: str | os.PathLike[str],
        pattern: str | None = None,
        max_size: int | str | None = None,
        *,
        overwrite: bool = False,
        calibration: Prompt | Sequence[Prompt] | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Write the weights as the device holds them to a new folder, which `Engine` loads.

        `pattern` names the parts by `{rank}` and `{part}`. `max_size` limits their bytes. With
        `calibration`, quantised weights are saved in the rounding that best suits those texts.
        """
        self._core.send(
            commands.save(path, pattern, max_size, overwrite, calibration, progress)
        ).result()

    def close(self) -> None:
        """Finish the present step and free the device. Open requests raise `EngineError`."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, requests: Sequence[Request]) -> list[Any]:
        outputs: SimpleQueue[RequestOutput] = SimpleQueue()
        for request in requests:
            request.send = outputs.put
        results: dict[Request, Any] = {}
        try:
            self._core.submit(requests)
            while len(results) < len(requests):
                request, result = outputs.get()
                if isinstance(result, Exception):
                    raise result
                results[request] = result
        except BaseException:
            self._core.abort(requests)
            raise
        return [results[request] for request in requests]


class Stream(BaseStream):
    """An iterator of `Delta`. The request runs whether or not anyone reads.

    Closing it, leaving its `with` block or dropping it aborts the request.
    """

    def __init__(self, engine: BaseEngine, request: Generation) -> None:
        """Streams come from `Engine.stream`."""
        super().__init__(engine)
        self.prompt_token_ids = list(request.prompt)
        self._outputs: SimpleQueue[tuple[Request | None, Any]] = SimpleQueue()
        self._request = request
        request.send = self._outputs.put
        self._core.submit([request])

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        try:
            delta = None if self._is_over else self._accept(self._outputs.get()[1])
        except BaseException:
            self.close()
            raise
        if delta is None:
            raise StopIteration
        return delta

    def close(self) -> None:
        """Abort the request if it is unfinished, and end the iteration. Any thread may call it."""
        self._abort()
        self._outputs.put((None, None))  # for a reader that is waiting

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
