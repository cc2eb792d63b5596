"""One model's way in: its tokenizer and template, and the checking and making of its requests."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, TypeAlias, TypeVar

from bedplate.checkpoint.files import list_text_files
from bedplate.checkpoint.fingerprint import Fingerprint
from bedplate.checkpoint.recipe import read_recipe
from bedplate.engine import validation
from bedplate.engine.chat.encoder import ChatEncoder, split_conversations
from bedplate.engine.chat.options import ChatOptions, ChatPrompt, Conversation
from bedplate.engine.detokenizer import Detokenizer
from bedplate.engine.embedding import EmbeddingRequest, encode_text
from bedplate.engine.generation import CompletionSequence, Generation
from bedplate.engine.reply.reader import ReplyReader
from bedplate.engine.request import LogitsRequest, Request
from bedplate.engine.sampler import Sampler, penalised_in_prompt
from bedplate.engine.sampling_defaults import read_sampling_defaults, with_defaults
from bedplate.engine.stops import TokenRules, TokenRulesCache
from bedplate.engine.tokenizer import (
    Tokenizer,
    Vocabulary,
    check_unicode,
    encode_within,
    has_tokenizer,
    read_end_token_ids,
)
from bedplate.plugin import (
    ContextLengthError,
    ReplySpec,
    RequestError,
    SamplingParams,
    SequenceStart,
    Task,
)
from bedplate.worker.config import WorkerConfig
from bedplate.worker.plan import Plan

Prompt: TypeAlias = str | Sequence[int]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams | None] | None

_Request = TypeVar("_Request", bound=Request)

_KINDS_OF_PROMPT = "a string or a list of token ids; several go in a list"
_EXAMPLES = {
    "generate": "a language model such as HuggingFaceTB/SmolLM2-135M-Instruct",
    "embed": "an encoder such as sentence-transformers/all-MiniLM-L6-v2",
}


class InputProcessor:
    """Its methods run in callers' threads."""

    plan: Plan

    def __init__(self, worker_config: WorkerConfig) -> None:
        """It comes before the weights load, so that a fault in these files costs little."""
        self.worker_config = worker_config
        folder = worker_config.folder
        self.text_files = list_text_files(folder)
        self.fingerprint = Fingerprint(folder / name for name in self.text_files)
        self._vocab_size = worker_config.config.model.vocab_size
        self._recipe = read_recipe(folder) if "embed" in self.tasks else None
        self._tokenizer = Tokenizer(folder) if has_tokenizer(folder) else None
        self._chat = None
        if self._tokenizer:
            formats = worker_config.hooks.reply_formats()
            template = worker_config.config.settings.chat_template
            self._chat = ChatEncoder(folder, self._tokenizer, formats, template)
        self._vocabulary = (
            Vocabulary(self._tokenizer, self._vocab_size) if self._tokenizer else None
        )
        ends = read_end_token_ids(folder, self._tokenizer, self._vocab_size)
        self._rules = TokenRulesCache(ends, self._vocab_size)
        self._sampling_defaults = read_sampling_defaults(folder) if "generate" in self.tasks else {}

    def open(self, plan: Plan) -> None:
        """Take requests, now that the model has started."""
        reply_format = self._chat.format if self._chat and self.has_chat_template else None
        show = partial(
            replace, sampling_defaults=dict(self._sampling_defaults), reply_format=reply_format
        )
        self.plan = show(plan, ranks=tuple(map(show, plan.ranks)))
        self._max_model_len = plan.max_model_len
        self._seeds = Random(plan.seed)

    @property
    def tasks(self) -> frozenset[Task]:
        return frozenset({self.worker_config.config.model.task})

    @property
    def has_chat_template(self) -> bool:
        return self._chat is not None and self._chat.template.exists

    @property
    def vocabulary(self) -> Sequence[bytes] | None:
        return self._vocabulary

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        if not isinstance(text, str):
            raise RequestError(f"text is a {type(text).__name__}. Pass a string.", "text")
        check_unicode(text, "text")
        return self._need_tokenizer("text").encode(text, add_special_tokens=add_special_tokens)

    def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        tokenizer = self._need_tokenizer("token_ids")
        values = validation.as_list(token_ids, "token_ids", "a list of token ids")
        checked = validation.check_token_ids(values, self._vocab_size, "token_ids")
        return tokenizer.decode(checked, skip_special_tokens=skip_special_tokens)

    def chat_prompt(
        self, messages: Conversation, options: ChatOptions, max_len: int | None = None
    ) -> ChatPrompt:
        self._need_task("generate")
        self._need_tokenizer("messages")
        assert self._chat
        max_len = max_len or self._max_model_len
        prompt = self._chat.encode(messages, options, max_len)
        validation.check_prompt_len(len(prompt), max_len, "messages")
        validation.check_token_ids(prompt, self._vocab_size, "messages")
        return prompt

    def generations(self, prompts: Prompt | Sequence[Prompt], params: Params) -> list[Generation]:
        self._need_task("generate")
        return self._each(validation.split_prompts(prompts), params, self._encode, "Prompt")

    def chats(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params,
        options: ChatOptions,
    ) -> list[Generation]:
        encode = partial(self.chat_prompt, options=options)
        return self._each(split_conversations(messages), params, encode, "Conversation")

    def streamed(self, prompt: Prompt, params: SamplingParams | None, group: object) -> Generation:
        self._need_task("generate")
        request = self._generation(
            self._encode(prompt), *self._resolve(validation.check_params(params))
        )
        request.is_streamed = True
        return self._as_one_call([request], group)[0]

    def logits(self, prompt: Prompt, cache_salt: str | None) -> LogitsRequest:
        self._need_task("generate")
        cache_salt = SamplingParams(cache_salt=cache_salt).cache_salt
        request = LogitsRequest(self._encode(prompt), self._vocab_size, cache_salt)
        return self._as_one_call([request])[0]

    def embedding_prompts(
        self, inputs: Prompt | Sequence[Prompt], truncate: bool | int
    ) -> list[list[int]]:
        self._need_task("embed")
        truncate = validation.check_truncate(truncate)
        if isinstance(inputs, list | tuple) and not inputs:
            raise RequestError("There are no inputs. Give at least one.", "inputs")
        given, prompts = validation.split_prompts(inputs), []
        for index, each in enumerate(given):
            with _naming("Input", index, len(given)):
                prompts.append(self._encode_input(each, truncate))
        return prompts

    def embeddings(
        self, inputs: Prompt | Sequence[Prompt], truncate: bool | int
    ) -> list[EmbeddingRequest]:
        prompts, size = (
            self.embedding_prompts(inputs, truncate),
            self.worker_config.config.model.hidden_size,
        )
        assert self._recipe
        return self._as_one_call([EmbeddingRequest(each, size, self._recipe) for each in prompts])

    def _as_one_call(self, requests: list[_Request], group: object = None) -> list[_Request]:
        """Mark requests as this model's, and as one caller's for the scheduler's fair shares."""
        group = object() if group is None else group
        for request in requests:
            request.inputs = self
            for sequence in request.sequences:
                sequence.group = group
        return requests

    def _encode_input(self, given: Prompt, truncate: bool | int) -> list[int]:
        assert self._recipe
        context = self._max_model_len
        limit = context if isinstance(truncate, bool) else min(truncate, context)
        token_ids: Sequence[Any]
        if isinstance(given, str):
            tokenizer = self._need_tokenizer("inputs")
            num_special = tokenizer.backend.num_special_tokens_to_add(False)
            if truncate and limit <= num_special:
                remedy = "Raise max_model_len" if context <= num_special else "Truncate"
                raise RequestError(
                    f"A text cut to {limit} tokens would hold only special tokens. {remedy} to "
                    f"{num_special + 1} or more.",
                    "truncate",
                )
            token_ids, is_cut = encode_text(tokenizer, self._recipe, given, limit)
        else:
            token_ids = validation.as_list(given, "inputs", _KINDS_OF_PROMPT)
            is_cut = len(token_ids) > limit
        if is_cut and not truncate:
            raise ContextLengthError(
                f"The input is too long for the context of {limit} tokens. Shorten it, or have it "
                'truncated: truncate=True, --truncate, or over HTTP "truncate_prompt_tokens": -1.',
                "inputs",
            )
        return self._check_prompt(token_ids[:limit], "inputs")

    def _each(
        self, inputs: list[Any], params: Params, encode: Callable[[Any], list[int]], noun: str
    ) -> list[Generation]:
        requests = []
        resolved: dict[int, tuple[SamplingParams, TokenRules]] = {}
        given = validation.split_params(params, len(inputs))  # kept, so that no id is reused
        for index, each in enumerate(given):
            with _naming(noun, index, len(inputs)):
                prompt = encode(inputs[index])
                if id(each) not in resolved:
                    resolved[id(each)] = self._resolve(each)
                requests.append(self._generation(prompt, *resolved[id(each)]))
        return self._as_one_call(requests)

    def _encode(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt, str):
            values = validation.as_list(prompt, "prompt", _KINDS_OF_PROMPT)
            token_ids = self._check_prompt(values, "prompt")
            if isinstance(prompt, ChatPrompt):
                return ChatPrompt(token_ids, prompt.reply, may_reason=prompt.may_reason)
            return token_ids
        encode = partial(self._need_tokenizer("prompt").encode, add_special_tokens=True)
        # An empty text is a mistake, even where a BOS token would make a prompt of it.
        token_ids = encode_within(encode, prompt, self._max_model_len, "prompt") if prompt else []
        return self._check_prompt(token_ids, "prompt")

    def _check_prompt(self, values: Sequence[Any], param: str) -> list[int]:
        validation.check_prompt_len(len(values), self._max_model_len, param)
        return validation.check_token_ids(values, self._vocab_size, param)

    def _resolve(self, params: SamplingParams) -> tuple[SamplingParams, TokenRules]:
        """Do the part of a request's making that is the same for each of its prompts."""
        if params.stop:
            self._need_tokenizer("stop")
        return with_defaults(params, self._sampling_defaults), self._rules.get(params)

    def _generation(
        self, prompt: list[int], params: SamplingParams, rules: TokenRules
    ) -> Generation:
        max_tokens = validation.resolve_max_tokens(params, len(prompt), self._max_model_len)
        tokenizer = self._tokenizer
        reply, budget = None, params.thinking_token_budget
        if isinstance(prompt, ChatPrompt):
            reply, budget = prompt.reply, budget if prompt.may_reason else 0
            prompt = list(prompt)
        elif budget is not None:
            raise RequestError(
                "thinking_token_budget needs a chat, since a plain prompt's reasoning is not "
                "read. Use chat or chat_prompt, or leave it out.",
                "thinking_token_budget",
            )
        start = SequenceStart(
            prompt_token_ids=tuple(prompt),
            end_token_ids=rules.ends,
            vocab_size=self._vocab_size,
            tokenizer=tokenizer.backend if tokenizer else None,
            reply=reply,
        )
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        request = Generation(prompt, params, max_tokens, rules, tokenizer)
        prompt_ids = penalised_in_prompt(params, prompt)
        for index in range(params.n):
            sampler = Sampler(
                params,
                rules,
                prompt_ids=prompt_ids,
                processors=self.worker_config.logits_processors(params, start),
                seed=seed,
                index=index,
            )
            skip = params.skip_special_tokens
            text = Detokenizer(tokenizer, prompt, skip_special_tokens=skip) if tokenizer else None
            reader = None
            if reply and tokenizer and _has_structure(reply):
                reader = ReplyReader(reply, tokenizer, skips_special=skip, budget=budget)
            request.sequences.append(CompletionSequence(request, index, sampler, text, reader))
        return request

    def _need_task(self, task: Task) -> None:
        if task not in self.tasks:
            model = self.worker_config.config.model
            raise RequestError(
                f"This model, a {model.architecture}, cannot {task}: it can only {model.task}. "
                f"Use it for that, or load {_EXAMPLES[task]}.",
                "model",
            )

    def _need_tokenizer(self, param: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                f"{self.worker_config.folder} has no tokenizer.json, vocab.txt, vocab.json, "
                "tokenizer.model or sentencepiece.bpe.model, so this model takes and gives only "
                "token ids. Copy its tokenizer's files there.",
                param,
            )
        return self._tokenizer


def _has_structure(reply: ReplySpec) -> bool:
    return bool(reply.tools or reply.format.reasoning) or reply.format.content != ("$content",)


@contextmanager
def _naming(noun: str, index: int, count: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if count > 1:
            error.args = (f"{noun} at index {index}: {error}",)
        raise
