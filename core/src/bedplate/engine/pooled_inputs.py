"""Checks the inputs of embedding models, classifiers and rerankers, and makes their requests."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from bedplate.engine import validation
from bedplate.engine.embedding import ClassificationRequest, EmbeddingRequest
from bedplate.engine.tokenizer import Tokenizer
from bedplate.plugin import ContextLengthError, ModelSpec, RequestError
from bedplate.plugin.errors import suggest
from bedplate.plugin.experimental import PoolingConfig
from bedplate.plugin.experimental.tokenizer import check_unicode


class PooledInputs:
    """The part of the `InputProcessor` for a model whose rows are pooled."""

    def __init__(
        self,
        model: ModelSpec,
        pooling: PoolingConfig,
        max_model_len: int,
        need_tokenizer: Callable[[str], Tokenizer],
    ) -> None:
        self._model, self._pooling, self._max_model_len = model, pooling, max_model_len
        self._need_tokenizer = need_tokenizer

    def prompts(
        self, inputs: Any, truncate: bool | int, prompt_name: str | None
    ) -> list[list[int]]:
        return self._each(inputs, partial(self._encode, self._prefix(prompt_name)), truncate)

    def embeddings(
        self, inputs: Any, truncate: bool | int, prompt_name: str | None, dimensions: int | None
    ) -> list[EmbeddingRequest]:
        dimensions = int(dimensions) if isinstance(dimensions, np.integer) else dimensions
        if dimensions is not None and not (
            type(dimensions) is int and 0 < dimensions <= self._size
        ):
            raise RequestError(
                f"dimensions is {reprlib.repr(dimensions)}, and this model's vectors have "
                f"{self._size}. Give a whole number from 1 to that.",
                "dimensions",
            )
        pooling, prefix, num_unpooled = self._pooling, self._prefix(prompt_name), 0
        if prefix and not pooling.pools_prefix:
            tokenizer = self._need_tokenizer("inputs")
            num_unpooled = tokenizer.count_prefix(prefix, lowercases=pooling.lowercases)
        return [
            EmbeddingRequest(prompt, self._model.hidden_size, pooling, num_unpooled, dimensions)
            for prompt in self.prompts(inputs, truncate, prompt_name)
        ]

    def classifications(
        self, inputs: Any, query: str | None, truncate: bool | int
    ) -> list[ClassificationRequest]:
        if not isinstance(query, str | None):
            raise RequestError(f"query is a {type(query).__name__}. Pass a string.", "query")
        prefix = self._pooling.prefix
        if query is None:
            encode = partial(self._encode, prefix)
        else:
            self._check_query(prefix + query, truncate)
            encode = partial(self._encode_pair, prefix + query)
        prompts = self._each(inputs, encode, truncate)
        return [ClassificationRequest(x, self._model.labels, self._pooling) for x in prompts]

    @cached_property
    def _size(self) -> int:
        return len(self._pooling.pool(np.ones((1, self._model.hidden_size), np.float32), 0))

    def _prefix(self, name: str | None) -> str:
        known = self._pooling.named_prefixes
        if name is None:
            return self._pooling.prefix
        if not isinstance(name, str) or name not in known:
            advice = suggest(str(name)[:100], known) if known else "It has none, so leave it out."
            raise RequestError(
                f"This model has no prompt named {reprlib.repr(name)}. {advice}", "prompt_name"
            )
        return known[name]

    def _each(
        self, inputs: Any, encode: Callable[[Any, bool | int], list[int]], truncate: bool | int
    ) -> list[list[int]]:
        truncate = validation.check_truncate(truncate)
        if isinstance(inputs, list | tuple) and not inputs:
            raise RequestError("There are no inputs. Give at least one.", "inputs")
        given, prompts = validation.split_prompts(inputs), []
        for index, each in enumerate(given):
            with validation.naming("Input", index, len(given)):
                prompts.append(encode(each, truncate))
        return prompts

    def _encode(self, prefix: str, given: Any, truncate: bool | int) -> list[int]:
        token_ids: Sequence[Any]
        if isinstance(given, str):
            tokenizer, lowercases = self._need_tokenizer("inputs"), self._pooling.lowercases
            limit = self._limit(truncate, tokenizer.backend.num_special_tokens_to_add(False))
            token_ids, is_cut = tokenizer.encode_truncated(
                prefix + given, limit, lowercases=lowercases
            )
        else:
            token_ids = validation.as_list(given, "inputs", validation.KINDS_OF_PROMPT)
            is_cut = len(token_ids) > (limit := self._limit(truncate, 0))
        return self._checked(token_ids[:limit], is_cut and not truncate)

    def _check_query(self, query: str, truncate: bool | int) -> None:
        """Raise for a query that no text can follow, so that the first text is not blamed."""
        check_unicode(query, "query")
        if validation.check_truncate(truncate):
            return
        _, is_cut = self._need_tokenizer("inputs").encode_pair(query, "", self._max_model_len)
        if is_cut:
            raise self._too_long("query", "query")

    def _encode_pair(self, query: str, text: Any, truncate: bool | int) -> list[int]:
        if not isinstance(text, str):
            raise RequestError(f"A text is a {type(text).__name__}. Pass strings.", "inputs")
        tokenizer, model = self._need_tokenizer("inputs"), self._model
        limit = self._limit(truncate, tokenizer.backend.num_special_tokens_to_add(True))
        pair, is_cut = tokenizer.encode_pair(query, text, limit)
        token_ids = self._checked(pair.ids, is_cut and not truncate)
        kinds = (min(kind, model.num_token_types - 1) for kind in pair.type_ids)
        return [x + kind * model.vocab_size for x, kind in zip(token_ids, kinds, strict=True)]

    def _limit(self, truncate: bool | int, num_special: int) -> int:
        context = self._max_model_len
        limit = context if isinstance(truncate, bool) else min(truncate, context)
        if truncate and limit <= num_special:
            remedy = "Raise max_model_len" if context <= num_special else "Truncate"
            raise RequestError(
                f"A text cut to {limit} tokens would hold only special tokens. {remedy} to "
                f"{num_special + 1} or more.",
                "truncate",
            )
        return limit

    def _checked(self, token_ids: Sequence[Any], is_too_long: bool) -> list[int]:
        if is_too_long:
            raise self._too_long("input", "inputs")
        validation.check_prompt_len(len(token_ids), self._max_model_len, "inputs")
        return validation.check_token_ids(token_ids, self._model.vocab_size, "inputs")

    def _too_long(self, noun: str, param: str) -> ContextLengthError:
        return ContextLengthError(
            f"The {noun} is too long for the context of {self._max_model_len} tokens. Shorten "
            "it, or have it truncated: truncate=True, --truncate, or over HTTP "
            '"truncate_prompt_tokens": -1.',
            param,
        )
