"""The request bodies and handlers of `/tokenize` and `/detokenize`, which follow vLLM's."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import SkipValidation

from bedplate import AsyncEngine, ContextLengthError
from bedplate_server.api.backend import Backend
from bedplate_server.api.bodies import Body
from bedplate_server.api.chat_fields import ConversationFields
from bedplate_server.api.errors import ApiError, renaming_params
from bedplate_server.api.truncation import MAX_PROMPT_TOKENS, MAX_TEXT_CHARACTERS


class TokenizeBody(ConversationFields):
    """A request to tokenize either a `prompt` or a chat's `messages`."""

    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {"return_token_strs": (False,)}

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    """A request to turn token ids into text."""

    model: str | None = None
    tokens: SkipValidation[list[int]]


class TokenizeHandler:
    """Returns the token ids of a text or a chat, even if they exceed the context."""

    num_sequences = 1

    def __init__(self, backend: Backend, body: TokenizeBody) -> None:
        self._engine, self._body = backend.engine, body
        self._model = backend.find_model(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise ApiError("Send either prompt or messages.", "prompt")

    async def respond(self) -> dict[str, Any]:
        body = self._body
        tokens: list[int]
        if body.prompt is None:
            with renaming_params({"template_args": "chat_template_kwargs"}):
                tokens = await body.conversation().encode(self._engine, MAX_PROMPT_TOKENS)
        else:
            tokens = await tokenize_text(self._engine, body.prompt, body.add_special_tokens)
        return {"count": len(tokens), "max_model_len": self._model.max_model_len, "tokens": tokens}


class DetokenizeHandler:
    """Returns the text of some token ids."""

    num_sequences = 1

    def __init__(self, backend: Backend, body: DetokenizeBody) -> None:
        backend.find_model(body.model)
        if not isinstance(body.tokens, list):
            raise ApiError("tokens must be a list of token ids.", "tokens")
        if len(body.tokens) > MAX_PROMPT_TOKENS:
            raise ApiError(
                f"tokens has {len(body.tokens)} entries, and the limit is {MAX_PROMPT_TOKENS}. "
                "Split it.",
                "tokens",
            )
        self._engine, self._tokens = backend.engine, body.tokens

    async def respond(self) -> dict[str, Any]:
        with renaming_params({"token_ids": "tokens"}):
            return {"prompt": await self._engine.detokenize(self._tokens)}


async def tokenize_text(engine: AsyncEngine, text: str, add_special_tokens: bool) -> list[int]:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ContextLengthError(
            f"prompt has {len(text)} characters, and the limit is {MAX_TEXT_CHARACTERS}. "
            "Shorten it.",
            "prompt",
        )
    with renaming_params({"text": "prompt"}):
        return await engine.tokenize(text, add_special_tokens=add_special_tokens)
