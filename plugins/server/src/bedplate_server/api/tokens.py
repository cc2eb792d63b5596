"""`/tokenize` and `/detokenize`, as vLLM has them."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import SkipValidation

from bedplate import AsyncEngine, ContextLengthError
from bedplate_server.api.backend import Backend
from bedplate_server.api.bodies import Body
from bedplate_server.api.chat_fields import ConversationFields
from bedplate_server.api.errors import ApiError, renaming
from bedplate_server.api.truncation import MOST_CHARACTERS, MOST_TOKENS


class TokenizeBody(ConversationFields):
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {"return_token_strs": (False,)}

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    model: str | None = None
    tokens: SkipValidation[list[int]]


class TokenizeAnswer:
    num_sequences = 1

    def __init__(self, backend: Backend, body: TokenizeBody) -> None:
        self._engine, self._body = backend.engine, body
        self._model = backend.find_model(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise ApiError("Send either prompt or messages.", "prompt")

    async def whole(self) -> dict[str, Any]:
        body = self._body
        tokens: list[int]
        if body.prompt is None:
            with renaming({"template_args": "chat_template_kwargs"}):
                tokens = await body.conversation().encode(self._engine, MOST_TOKENS)
        else:
            tokens = await tokenize_text(self._engine, body.prompt, body.add_special_tokens)
        return {"count": len(tokens), "max_model_len": self._model.max_model_len, "tokens": tokens}


class DetokenizeAnswer:
    num_sequences = 1

    def __init__(self, backend: Backend, body: DetokenizeBody) -> None:
        backend.find_model(body.model)
        if not isinstance(body.tokens, list):
            raise ApiError("tokens must be a list of token ids.", "tokens")
        if len(body.tokens) > MOST_TOKENS:
            raise ApiError(
                f"tokens has {len(body.tokens)} entries, and the limit is {MOST_TOKENS}. Split it.",
                "tokens",
            )
        self._engine, self._tokens = backend.engine, body.tokens

    async def whole(self) -> dict[str, Any]:
        with renaming({"token_ids": "tokens"}):
            return {"prompt": await self._engine.detokenize(self._tokens)}


async def tokenize_text(engine: AsyncEngine, text: str, add_special_tokens: bool) -> list[int]:
    if len(text) > MOST_CHARACTERS:
        raise ContextLengthError(
            f"prompt has {len(text)} characters, and the limit is {MOST_CHARACTERS}. Shorten it.",
            "prompt",
        )
    with renaming({"text": "prompt"}):
        return await engine.tokenize(text, add_special_tokens=add_special_tokens)
