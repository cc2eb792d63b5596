"""Checks a request against the model in the caller's thread, before anything runs."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bedplate.plugin import ContextLengthError, RequestError, SamplingParams
from bedplate.plugin.sampling import as_plain

KINDS_OF_PROMPT = "a string or a list of token ids; several go in a list"


@contextmanager
def naming(noun: str, index: int, count: int) -> Iterator[None]:
    """Put an input's index before the message of its error, if there are several inputs."""
    try:
        yield
    except RequestError as error:
        if count > 1:
            error.args = (f"{noun} at index {index}: {error}",)
        raise


def split_prompts(prompts: Any) -> list[Any]:
    """Return one prompt, or a list of them, as a list."""
    prompts = as_plain(prompts)
    if _is_list(prompts) and prompts:
        first = as_plain(prompts[0])
        # After a missing value, such as None or NaN, the last still shows what they are.
        if (
            isinstance(first, str)
            or _is_list(first)
            or (type(first) is not int and isinstance(prompts[-1], str))
        ):
            return list(prompts)
    return [prompts]


def split_params(params: Any, num_prompts: int) -> list[SamplingParams]:
    """Return the parameters of each prompt."""
    if not _is_list(params):
        return [check_params(params)] * num_prompts
    if len(params) != num_prompts:
        raise RequestError(
            f"There are {len(params)} params for {num_prompts} prompts. Give one for all, or one "
            "for each.",
            "params",
        )
    return [check_params(each) for each in params]


def check_params(params: Any) -> SamplingParams:
    if params is None:
        return SamplingParams()
    if not isinstance(params, SamplingParams):
        raise RequestError(
            f"params is a {type(params).__name__}. Pass a bedplate.SamplingParams.", "params"
        )
    return params


def as_list(token_ids: Any, param: str, expected: str) -> Sequence[Any]:
    """Return a list or an array as a sequence, without looking at its members."""
    values: Sequence[Any] = as_plain(token_ids)
    if not _is_list(values):
        raise RequestError(f"{param} is a {type(token_ids).__name__}. Pass {expected}.", param)
    return values


def check_token_ids(values: Iterable[Any], vocab_size: int, param: str) -> list[int]:
    token_ids = [value if type(value) is int else as_plain(value) for value in values]
    for value in token_ids:
        if type(value) is not int or not 0 <= value < vocab_size:
            raise RequestError(
                f"{param} holds {reprlib.repr(value)}, which is not a token id of this model. "
                f"Use integers from 0 to {vocab_size - 1}.",
                param,
            )
    return token_ids


def check_prompt_len(prompt_len: int, max_model_len: int, param: str) -> None:
    if not prompt_len:
        raise RequestError("The prompt has no tokens. Give at least one.", param)
    if prompt_len > max_model_len:
        raise ContextLengthError(
            f"The prompt has {prompt_len} tokens, but the context holds {max_model_len}. "
            "Shorten it, or raise max_model_len.",
            param,
        )


def resolve_max_tokens(params: SamplingParams, prompt_len: int, max_model_len: int) -> int:
    """Return how many tokens the request may generate, if the context has room for them."""
    room = max_model_len - prompt_len
    if params.max_tokens is not None:
        param, needed = "max_tokens", params.max_tokens
    elif params.min_tokens:
        param, needed = "min_tokens", params.min_tokens
    elif not room:
        raise ContextLengthError(
            f"The prompt's {prompt_len} tokens fill the context of {max_model_len}, and leave no "
            "room for an answer. Shorten it, or raise max_model_len.",
            "prompt",
        )
    else:
        return room
    if needed > room:
        raise ContextLengthError(
            f"The prompt's {prompt_len} tokens and {param}={needed} make {prompt_len + needed}, "
            f"but the context holds {max_model_len}. Shorten the prompt, lower {param}, or raise "
            "max_model_len.",
            param,
        )
    return room if params.max_tokens is None else params.max_tokens


def check_truncate(truncate: Any) -> bool | int:
    value = as_plain(truncate)
    if isinstance(value, bool) or (isinstance(value, int) and value > 0):
        return value
    raise RequestError(
        f"truncate is {reprlib.repr(truncate)}. Pass True, False or a number of tokens above 0.",
        "truncate",
    )


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def as_path(given: object, param: str) -> Path:
    """Return a folder's real path. Links are followed, so that it is staged on the right disk."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or not text or "\0" in text:
        raise RequestError(f"{param} is {given!r}. Give the path of a folder.", param)
    # Unlike Path's, these raise for neither an unknown user nor a loop of links.
    return Path(os.path.realpath(os.path.expanduser(text)))  # noqa: PTH111
