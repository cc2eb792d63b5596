"""`/tokenize` and `/detokenize`, as vLLM has them."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import SkipValidation

from bedplate import AsyncEngine
from bedplate_server.api.backend import Backend
from bedplate_server.api.bodies import Body
from bedplate_server.api.conversation import ConversationFields
from bedplate_server.api.errors import ApiError, renaming

MOST_CHARACTERS = 2_000_000
MOST_TOKENS = 1_000_000


class TokenizeBody(ConversationFields):
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "continue_final_message": (False,),
        "return_token_strs": (False,),
    }

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    model: str | None = None
    tokens: SkipValidation[list[int]]


async def tokenize(backend: Backend, body: TokenizeBody) -> dict[str, Any]:
    model = backend.find_model(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("Send either prompt or messages.", "prompt")
    if body.prompt is None:
        tokens = await body.encode(backend.engine, MOST_TOKENS)
    else:
        tokens = await tokenize_text(backend.engine, body.prompt, body.add_special_tokens)
    return {"count": len(tokens), "max_model_len": model.max_model_len, "tokens": tokens}


async def tokenize_text(engine: AsyncEngine, text: str, add_special_tokens: bool) -> list[int]:
    _check_size("prompt", len(text), MOST_CHARACTERS, "characters")
    with renaming({"text": "prompt"}):
        return await engine.tokenize(text, add_special_tokens=add_special_tokens)


async def detokenize(backend: Backend, body: DetokenizeBody) -> dict[str, Any]:
    backend.find_model(body.model)
    if not isinstance(body.tokens, list):
        raise ApiError("tokens must be a list of token ids.", "tokens")
    _check_size("tokens", len(body.tokens), MOST_TOKENS, "entries")
    with renaming({"token_ids": "tokens"}):
        return {"prompt": await backend.engine.detokenize(body.tokens)}


def _check_size(param: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise ApiError(f"{param} has {size} {unit}, and the limit is {limit}. Split it.", param)
