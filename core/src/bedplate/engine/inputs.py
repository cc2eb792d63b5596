"""Turns callers' prompts, chats and inputs into checked requests for one model."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, TypeAlias, TypeVar

from bedplate.checkpoint.adapters import fit_adapter, read_adapter
from bedplate.checkpoint.files import list_text_files
from bedplate.checkpoint.fingerprint import Fingerprint
from bedplate.engine import validation
from bedplate.engine.embedding import ClassificationRequest, EmbeddingRequest
from bedplate.engine.generation import CompletionSequence, Generation
from bedplate.engine.generation_config import (
    read_end_token_ids,
    read_sampling_defaults,
    read_suppressed_tokens,
    with_defaults,
)
from bedplate.engine.images import PlacedSpan, place_spans
from bedplate.engine.pooled_inputs import PooledInputs
from bedplate.engine.request import LogitsRequest, Request
from bedplate.engine.sampler import Sampler, penalised_in_prompt
from bedplate.engine.stops import TokenRules, TokenRulesCache
from bedplate.engine.ticket import Ticket, current_ticket
from bedplate.engine.tokenizer import Detokenizer, Tokenizer, Vocabulary
from bedplate.hooks.manager import Hooks
from bedplate.hooks.negotiation import why_no_images
from bedplate.plugin import (
    ContextLengthError,
    LogitsProcessor,
    ModelError,
    Progress,
    RequestError,
    SamplingParams,
    SequenceStart,
    SettingsError,
    Task,
)
from bedplate.plugin.errors import suggest
from bedplate.plugin.experimental import PromptImage
from bedplate.plugin.experimental.chat import Chat, ChatOptions, Conversation
from bedplate.plugin.experimental.tokenizer import check_unicode, encode_within
from bedplate.plugin.reply import ChatPrompt
from bedplate.worker.config import WorkerConfig
from bedplate.worker.plan import Plan

Prompt: TypeAlias = str | Sequence[int]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams | None] | None

_Request = TypeVar("_Request", bound=Request)

_MOST_CALIBRATION_TOKENS = 65_536  # They all go through the model in one step.
_EXAMPLES = {
    "generate": "a language model such as HuggingFaceTB/SmolLM2-135M-Instruct",
    "embed": "an encoder such as sentence-transformers/all-MiniLM-L6-v2",
    "classify": "a model whose class ends in ForSequenceClassification",
    "score": "a reranker such as cross-encoder/ms-marco-MiniLM-L6-v2",
}


class InputProcessor:
    """Tokenizes and checks inputs, and makes requests of them. Runs in callers' threads."""

    plan: Plan

    def __init__(self, worker_config: WorkerConfig) -> None:
        """Read the checkpoint's text files. This precedes the weights, so a fault shows early."""
        self.worker_config = replace(worker_config, adapters={})  # A removed one must be freed.
        self.adapters = dict(worker_config.adapters)
        self.tasks = worker_config.tasks
        config, hooks = worker_config.config, worker_config.hooks
        folder = worker_config.checkpoint.folder
        self.text_files = list_text_files(folder)
        self.fingerprint = Fingerprint(folder / name for name in self.text_files)
        self.weights_fingerprint = Fingerprint(worker_config.checkpoint.files())
        self._vocab_size = config.model.vocab_size
        self._tokenizer: Tokenizer | None = None
        self._chat: Chat | None = None
        self.vocabulary: Sequence[bytes] | None = None
        if loaded := hooks.tokenizer(folder):
            self._tokenizer = Tokenizer(loaded)
            self.vocabulary = Vocabulary(self._tokenizer, self._vocab_size)
            self._chat = hooks.chat(config, folder, loaded, hooks.reply_formats())
            if config.settings.chat_template and not self._chat:
                raise SettingsError(hooks.explain_absence("builtin-chat", "A chat template"))
        pooling = worker_config.pooling
        if pooling and pooling.prefix and not pooling.pools_prefix and not loaded:
            raise ModelError(self._explain_no_tokenizer())
        ends = read_end_token_ids(folder, self._tokenizer, self._vocab_size)
        suppressed = read_suppressed_tokens(folder, self._vocab_size)
        self._rules = TokenRulesCache(ends, self._vocab_size, suppressed)
        self._sampling_defaults = read_sampling_defaults(folder) if "generate" in self.tasks else {}

    def open(self, plan: Plan) -> None:
        """Begin to take requests, with the plan of the model that has now started."""
        reply_format = self._chat.reply_format if self._chat else None
        complete = partial(
            replace, sampling_defaults=dict(self._sampling_defaults), reply_format=reply_format
        )
        self.plan = complete(plan, ranks=tuple(map(complete, plan.ranks)))
        self._max_model_len = plan.max_model_len
        self._seeds = Random(plan.seed)

    @property
    def has_chat_template(self) -> bool:
        # Without the plugin nobody knows, and a "no" would have chats run as plain prompts.
        return self._tokenizer is not None and self._need_chat().reply_format is not None

    def add_adapter(self, name: str, path: str | os.PathLike[str], progress: Progress) -> None:
        own = self.worker_config
        if "adapters" not in own.config.features:
            raise SettingsError(
                "This engine has no slots for adapters. Start it with max_adapters set, such as "
                "to 4, or with an adapter."
            )
        stored = read_adapter(name, path, own.hooks.adapter, own.hooks.remote, progress)
        self.adapters[name] = fit_adapter(name, stored, own.model_class, own.checkpoint, own.config)

    def remove_adapter(self, name: str) -> None:
        if not isinstance(name, str) or self.adapters.pop(name, None) is None:
            raise self._unknown_adapter(name)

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
        max_len = max_len or self._max_model_len
        prompt = self._need_chat().encode(
            messages, replace(options, read_images=self._read_images), max_len
        )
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
        return self._each(_split_conversations(messages), params, encode, "Conversation")

    def streamed(self, prompt: Prompt, params: SamplingParams | None, group: object) -> Generation:
        self._need_task("generate")
        request = self._generation(
            self._encode(prompt), *self._resolve(validation.check_params(params))
        )
        request.is_streamed = True
        return self._as_one_call([request], group)[0]

    def logits(self, prompt: Prompt, cache_salt: str | None, adapter: str | None) -> LogitsRequest:
        self._need_task("generate")
        params = SamplingParams(cache_salt=cache_salt, adapter=adapter)
        token_ids = self._encode(prompt)
        request = LogitsRequest(list(token_ids), self._vocab_size, params.cache_salt)
        request.spans = self._place_spans(token_ids)
        self._give_adapter(request, params.adapter)
        return self._as_one_call([request])[0]

    def embedding_prompts(
        self, inputs: Prompt | Sequence[Prompt], truncate: bool | int, prompt_name: str | None
    ) -> list[list[int]]:
        return self._pooled("embed").prompts(inputs, truncate, prompt_name)

    def embeddings(
        self,
        inputs: Prompt | Sequence[Prompt],
        truncate: bool | int,
        prompt_name: str | None,
        dimensions: int | None,
    ) -> list[EmbeddingRequest]:
        requests = self._pooled("embed").embeddings(inputs, truncate, prompt_name, dimensions)
        return self._as_one_call(requests)

    def classifications(
        self, inputs: Prompt | Sequence[Prompt], query: str | None, truncate: bool | int
    ) -> list[ClassificationRequest]:
        return self._as_one_call(self._pooled("classify").classifications(inputs, query, truncate))

    def scorings(
        self, query: str, texts: str | Sequence[str], truncate: bool | int
    ) -> list[ClassificationRequest]:
        self._need_task("score")
        if query is None:
            raise RequestError("query is None. Pass a string.", "query")
        return self.classifications(texts, query, truncate)

    def calibration_texts(self, prompts: Prompt | Sequence[Prompt]) -> list[list[int]]:
        given, texts, num_tokens = validation.split_prompts(prompts), [], 0
        for index, prompt in enumerate(given):
            with validation.naming("Calibration text", index, len(given)):
                texts.append(list(self._encode(prompt)))
            num_tokens += len(texts[-1])
            if num_tokens > _MOST_CALIBRATION_TOKENS:
                raise RequestError(
                    f"The texts have over {_MOST_CALIBRATION_TOKENS:,} tokens. Give fewer.",
                    "calibration",
                )
        return texts

    def _pooled(self, task: Task) -> PooledInputs:
        self._need_task(task)
        model, pooling = self.worker_config.config.model, self.worker_config.pooling
        assert pooling
        return PooledInputs(model, pooling, self._max_model_len, self._need_tokenizer)

    def _as_one_call(self, requests: list[_Request], group: object = None) -> list[_Request]:
        """Mark requests as this model's, and as one caller's for the scheduler's fair shares."""
        group = object() if group is None else group
        ticket = current_ticket.get() or Ticket()
        ticket.queued = ticket.queued or time.monotonic()
        for request in requests:
            request.inputs = self
            for sequence in request.sequences:
                sequence.group, sequence.ticket = group, ticket
        return requests

    def _each(
        self, inputs: list[Any], params: Params, encode: Callable[[Any], list[int]], noun: str
    ) -> list[Generation]:
        """Return a request for each input. An error says which input it is about."""
        requests = []
        resolved: dict[int, tuple[SamplingParams, TokenRules]] = {}
        given = validation.split_params(params, len(inputs))  # kept, so that no id is reused
        for index, each in enumerate(given):
            with validation.naming(noun, index, len(inputs)):
                prompt = encode(inputs[index])
                if id(each) not in resolved:
                    resolved[id(each)] = self._resolve(each)
                requests.append(self._generation(prompt, *resolved[id(each)]))
        return self._as_one_call(requests)

    def _encode(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt, str):
            values = validation.as_list(prompt, "prompt", validation.KINDS_OF_PROMPT)
            token_ids = self._check_prompt(values, "prompt")
            if isinstance(prompt, ChatPrompt):
                return ChatPrompt(
                    token_ids, prompt.reply, may_reason=prompt.may_reason, images=prompt.images
                )
            return token_ids
        encode = partial(self._need_tokenizer("prompt").encode, add_special_tokens=True)
        # An empty text is a mistake, even where a BOS token would make a prompt of it.
        token_ids = encode_within(encode, prompt, self._max_model_len, "prompt") if prompt else []
        return self._check_prompt(token_ids, "prompt")

    def _check_prompt(self, values: Sequence[Any], param: str) -> list[int]:
        validation.check_prompt_len(len(values), self._max_model_len, param)
        return validation.check_token_ids(values, self._vocab_size, param)

    def _resolve(self, params: SamplingParams) -> tuple[SamplingParams, TokenRules]:
        """Return the params with the model's defaults, and their rules. Prompts can share both."""
        if params.stop:
            self._need_tokenizer("stop")
        return with_defaults(params, self._sampling_defaults), self._rules.get(params)

    def _generation(
        self, prompt: list[int], params: SamplingParams, rules: TokenRules
    ) -> Generation:
        max_tokens = validation.resolve_max_tokens(params, len(prompt), self._max_model_len)
        tokenizer, spans = self._tokenizer, self._place_spans(prompt)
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
        request.spans = spans
        prompt_ids = penalised_in_prompt(params, prompt)
        for index in range(params.n):
            sampler = Sampler(
                params,
                rules,
                prompt_ids=prompt_ids,
                processors=logits_processors(self.worker_config.hooks, params, start),
                seed=seed,
                index=index,
            )
            skip = params.skip_special_tokens
            text = Detokenizer(tokenizer, prompt, skip_special_tokens=skip) if tokenizer else None
            reader = None
            if reply and tokenizer:
                reader = self._need_chat().reply_reader(
                    reply, skips_special=skip, thinking_budget=budget
                )
            request.sequences.append(CompletionSequence(request, index, sampler, text, reader))
        self._give_adapter(request, params.adapter)
        return request

    def _read_images(self, images: Sequence[object]) -> list[PromptImage]:
        own = self.worker_config
        if own.vision is None:
            why = why_no_images(own.config, own.hooks.plugins) or (
                "no plugin can encode them for this checkpoint. That takes bedplate-transformers, "
                "and the original safetensors with their vision tower and preprocessor_config.json"
            )
            raise RequestError(f"This engine takes no images: {why}. Send only text.", "messages")
        if len(images) > (most := own.config.settings.max_images):
            raise ContextLengthError(
                f"There are {len(images)} images, but max_images is {most}. Send fewer.", "messages"
            )
        read = []
        for index, image in enumerate(images):
            with validation.naming("Image", index, len(images)):
                read.append(own.vision.read(image))
        return read

    def _place_spans(self, prompt: list[int]) -> list[PlacedSpan]:
        if not (isinstance(prompt, ChatPrompt) and prompt.images):
            return []
        return place_spans(prompt, prompt.images, self.worker_config.config)

    def _give_adapter(self, request: Request, name: str | None) -> None:
        """The request keeps these values, whatever becomes of the name."""
        if name is None:
            return
        if (adapter := self.adapters.get(name)) is None:
            raise self._unknown_adapter(name)
        for sequence in request.sequences:
            sequence.use_adapter(adapter)

    def _unknown_adapter(self, name: object) -> RequestError:
        shown, names = str(name)[:100], list(self.adapters)
        advice = suggest(shown, names) if names else "Add it first."
        return RequestError(f"This engine has no adapter named {shown!r}. {advice}", "adapter")

    def _need_task(self, task: Task) -> None:
        if task not in self.tasks:
            model = self.worker_config.config.model
            raise RequestError(
                f"This model, a {model.architecture}, cannot {task}: it can only "
                f"{' or '.join(sorted(self.tasks))}. Use it for that, or load {_EXAMPLES[task]}.",
                "model",
            )

    def _need_tokenizer(self, param: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(self._explain_no_tokenizer(), param)
        return self._tokenizer

    def _explain_no_tokenizer(self) -> str:
        hooks = self.worker_config.hooks
        if "builtin-tokenizer" not in hooks.implementers("bedplate_tokenizer"):
            return hooks.explain_absence("builtin-tokenizer", "Text")
        checkpoint = self.worker_config.checkpoint
        if checkpoint.path != checkpoint.folder:
            return f"{checkpoint.path} has no tokenizer. Give token ids, or use a file with one."
        return (
            f"{checkpoint.path} has no tokenizer.json, vocab.txt, vocab.json, "
            "tokenizer.model or sentencepiece.bpe.model, so this model takes and gives only "
            "token ids. Copy its tokenizer's files there."
        )

    def _need_chat(self) -> Chat:
        self._need_tokenizer("messages")
        if self._chat is None:
            hooks = self.worker_config.hooks
            raise RequestError(hooks.explain_absence("builtin-chat", "A chat"), "messages")
        return self._chat


def logits_processors(
    hooks: Hooks, params: SamplingParams, sequence: SequenceStart
) -> list[LogitsProcessor]:
    """Return one sequence's processors. Refuse a request that needs a plugin which is absent."""
    takers = hooks.implementers("bedplate_logits_processor")
    for unknown in params.extra.keys() - takers:
        name = unknown[:100]  # A client may have sent megabytes, which are slow to compare.
        raise RequestError(
            f"`extra` addresses {name!r}, but no active plugin of that name processes logits. "
            f"{suggest(name, takers)}",
            "extra",
        )
    enforcers = (p for p in hooks.plugins if p.manifest.enforces_tools and not p.error)
    if sequence.reply and sequence.reply.needs_grammar and not any(enforcers):
        raise RequestError(
            "A forced or strict tool call needs a plugin that holds it to its schema. Install "
            "bedplate-server, and leave its plugin `structured` enabled.",
            "tool_choice" if sequence.reply.is_call_forced else "tools",
        )
    return hooks.logits_processors(params, sequence) if takers else []


def _split_conversations(messages: Any) -> list[Any]:
    """Return one conversation, or a list of them, as a list."""
    is_list = isinstance(messages, list | tuple) and messages
    return list(messages) if is_list and isinstance(messages[0], list | tuple) else [messages]
