"""The request body and handler of `/v1/embeddings`."""

from __future__ import annotations

import asyncio
import base64
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from bedplate_server.api.backend import Backend
from bedplate_server.api.bodies import Body, Priority
from bedplate_server.api.completions import split_prompts
from bedplate_server.api.errors import renaming_params, wording_overflow
from bedplate_server.api.record import current_record
from bedplate_server.api.truncation import TruncationLength

if TYPE_CHECKING:
    from torch import Tensor


class EmbeddingBody(Body):
    """A request to embed one or more inputs."""

    IGNORED = frozenset({"request_id", "user"})
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "add_special_tokens": (True,),
        "messages": (),
        "normalize": (),
        "truncation_side": ("right",),
    }

    model: str | None = None
    priority: Priority = None
    input: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate_prompt_tokens: TruncationLength | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    """Accepted but unused: embedding inputs never use the prefix cache."""


class EmbeddingHandler:
    """Embeds the inputs, and returns the vectors as floats or base64."""

    def __init__(self, backend: Backend, body: EmbeddingBody) -> None:
        self._backend, self._body = backend, body
        self._model = backend.find_model(body.model)
        self._inputs = split_prompts(body.input, "input")
        self.num_sequences = len(self._inputs)

    async def respond(self) -> dict[str, Any]:
        body, engine = self._body, self._backend.engine
        truncate = body.truncate_prompt_tokens == -1 or body.truncate_prompt_tokens or False
        names = {"inputs": "input", "truncate": "truncate_prompt_tokens"}
        with renaming_params(names), wording_overflow(self._model.max_model_len):
            name = body.prompt_name
            prompts = await engine.embedding_prompts(
                self._inputs, truncate=truncate, prompt_name=name
            )
            self._backend.check_unchanged(self._model)
            vectors = await engine.embed(prompts, prompt_name=name, dimensions=body.dimensions)
        tokens = current_record().prompt_tokens = sum(map(len, prompts))
        return {
            "object": "list",
            "model": body.model or self._model.names[0],
            "data": await asyncio.to_thread(self._encode, vectors),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def _encode(self, vectors: Tensor) -> list[dict[str, Any]]:
        is_float = self._body.encoding_format == "float"
        encoded = (
            vector.tolist() if is_float else base64.b64encode(vector.astype("<f4")).decode()
            for vector in vectors.numpy()
        )
        return [{"object": "embedding", "index": n, "embedding": x} for n, x in enumerate(encoded)]
