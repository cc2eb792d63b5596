"""The request body and handler of `/v1/completions`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from pydantic import SkipValidation

from bedplate import Completion, Delta, Logprob, Output, SamplingParams
from bedplate_server.api.backend import Backend
from bedplate_server.api.choices import ChoicesHandler
from bedplate_server.api.errors import ApiError
from bedplate_server.api.fields import GenerationBody, NumAlternatives
from bedplate_server.api.handler import Json
from bedplate_server.api.logprobs import CompletionLogprobs
from bedplate_server.api.run import Prompt, Run
from bedplate_server.api.tokens import tokenize_text

MAX_PROMPTS = 2048
_DEFAULT_MAX_TOKENS = 16


class CompletionBody(GenerationBody):
    """A request to continue one or more prompts."""

    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        **GenerationBody.UNSUPPORTED,
        "suffix": ("",),
    }

    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    echo: bool = False
    logprobs: NumAlternatives | None = None
    add_special_tokens: bool = True


class CompletionHandler(ChoicesHandler[CompletionBody]):
    """Generates `n` text completions for each prompt."""

    ID_PREFIX = "cmpl"
    WHOLE_OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, backend: Backend, body: CompletionBody, defaults: Mapping[str, Any]) -> None:
        super().__init__(backend, body)
        # Prompt logprobs arrive only with the final output, so a stream gets them from a separate
        # run.
        scoring = body.logprobs if body.echo and not body.stream else None
        # A batch's default thinking budget applies only to its chats.
        defaults = {**defaults, "thinking_token_budget": None}
        self.params = self._make_params(defaults, logprobs=body.logprobs, prompt_logprobs=scoring)
        self.echoes = body.echo
        if self.params.max_tokens is None and "max_tokens" not in defaults:
            self.default_max_tokens = max(_DEFAULT_MAX_TOKENS, self.params.min_tokens)
        self._prompts = split_prompts(body.prompt, "prompt")
        self.num_sequences = len(self._prompts) * self.params.n
        self._tables: dict[int, CompletionLogprobs] = {}
        self._echoed: set[int] = set()

    async def _make_prompts(self) -> Sequence[Prompt]:
        engine, adds_special = self.backend.engine, self.body.add_special_tokens
        truncation = self._plan_truncation()
        prompts = []
        for number, prompt in enumerate(self._prompts):
            if truncation and not isinstance(prompt, str):
                prompt = self._prompts[number] = truncation.cut(prompt)
            elif truncation and isinstance(prompt, str):
                kept = await truncation.cut_text(engine, prompt, adds_special)
                prompt = self._prompts[number] = kept or prompt
            if isinstance(prompt, str) and not adds_special:
                prompt = await tokenize_text(engine, prompt, add_special_tokens=False)
            prompts.append(prompt)
        return prompts

    def _make_scoring_run(self, prompts: Sequence[Prompt]) -> Run | None:
        if not self.body.echo or self.body.logprobs is None:
            return None
        params = SamplingParams(
            max_tokens=0, prompt_logprobs=self.body.logprobs, cache_salt=self.params.cache_salt
        )
        return Run(self.backend, self.model, prompts, params, echoes=True)

    def _whole_choices(self, outputs: Sequence[Output]) -> list[Json]:
        self.scored = outputs
        completions = [each for output in outputs for each in output.completions]
        return [self._choice(index, each) for index, each in enumerate(completions)]

    def _chunk_choices(self, index: int, delta: Delta) -> Iterator[Json]:
        choice = self._choice(index, delta)
        if choice["text"] or delta.logprobs or delta.finish_reason:
            yield choice

    def _choice(self, index: int, part: Completion | Delta) -> Json:
        """Return a choice, or a streamed part of one. With `echo`, it starts with the prompt."""
        text, token_ids = part.text, part.token_ids
        entries: Sequence[Logprob | None] | None = part.logprobs
        if self.body.echo and index not in self._echoed:
            self._echoed.add(index)
            number = index // self.params.n
            text = self._spell(self._prompts[number]) + text
            if entries is not None:
                scored = self.scored[number]
                token_ids = scored.prompt_token_ids + token_ids
                entries = [*(scored.prompt_logprobs or ()), *entries]
        logprobs = None
        if entries is not None:
            if index not in self._tables:
                self._tables[index] = CompletionLogprobs(self.vocabulary)
            logprobs = self._tables[index].part(token_ids, entries)
        return {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": part.finish_reason,
            "stop_reason": part.stop_reason,
        }

    def _spell(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return prompt
        return b"".join(self.vocabulary[token_id] for token_id in prompt).decode(errors="replace")


def split_prompts(given: Any, field: str) -> list[Prompt]:
    """Return a field that holds one prompt or several as a list. The engine checks token ids."""
    is_many = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if is_many else [given]
    if len(prompts) > MAX_PROMPTS:
        raise ApiError(
            f"{field} has {len(prompts)} entries, and the limit is {MAX_PROMPTS}. Send fewer.",
            field,
        )
    if not all(isinstance(each, str | list) for each in prompts):
        raise ApiError(
            f"{field} must be a string, a list of token ids, or a list of either.", field
        )
    return list(prompts)
