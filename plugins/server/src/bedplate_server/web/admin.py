"""The routes that `--enable-admin` adds: sleep, wake, model swap, adapters and profiling."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any

from fastapi import FastAPI, Query
from pydantic import Field

from bedplate import EngineError, OutOfMemoryError
from bedplate_server.api.backend import Backend, check_adapter_names
from bedplate_server.api.bodies import Body
from bedplate_server.api.errors import ApiError
from bedplate_server.web.posts import PostRoutes
from bedplate_server.web.replies import DeferredReply

_Name = Annotated[str, Field(min_length=1, max_length=4096)]


class LoadBody(Body):
    """A request to replace the loaded model."""

    model: _Name
    settings: dict[str, Any] = Field(default_factory=dict)
    served_model_name: _Name | None = None


class LoadAdapterBody(Body):
    """A request to add a LoRA adapter, as vLLM takes it."""

    lora_name: _Name
    lora_path: _Name
    load_inplace: bool = False


class UnloadAdapterBody(Body):
    """A request to remove a LoRA adapter, as vLLM takes it."""

    IGNORED = frozenset({"lora_int_id"})

    lora_name: _Name


def add_admin_routes(
    app: FastAPI, posts: PostRoutes, backend: Backend, fixed_names: Sequence[str]
) -> None:
    engine = backend.engine
    # Concurrent swaps must update the served name in the same order as the model.
    swapping = asyncio.Lock()

    @contextmanager
    def conflict_if_refused() -> Iterator[None]:
        """Reply 409 if a live engine cannot do this in its present state."""
        try:
            yield
        except (EngineError, OutOfMemoryError) as error:
            if engine.closed:
                raise
            raise ApiError(str(error), status=409) from error

    @app.get("/is_sleeping")
    async def is_sleeping() -> dict[str, bool]:
        return {"is_sleeping": engine.asleep}

    @app.post("/sleep")
    async def sleep(level: int = 1) -> dict[str, bool]:
        with conflict_if_refused():
            await engine.sleep(level)
        return await is_sleeping()

    @app.post("/wake_up")
    async def wake_up(tags: Annotated[list[str] | None, Query()] = None) -> dict[str, bool]:
        with conflict_if_refused():
            await engine.wake(tags)
        return await is_sleeping()

    async def load(body: LoadBody) -> dict[str, str]:
        for name in body.settings.keys() & {"self", "model", "progress", "adapters", "options"}:
            raise ApiError(f"Unknown setting {name!r}. Leave it out.", "settings")
        if body.settings.get("chat_template") is not None:
            # Any file is a valid template, so /tokenize would reveal the file's text.
            raise ApiError(
                "A request cannot name a file as chat_template. Start the server with "
                "--chat-template, or put a chat_template.jinja in the model's folder.",
                "settings",
            )
        names = [body.served_model_name] if body.served_model_name else fixed_names or [body.model]
        async with swapping:
            with conflict_if_refused():
                await engine.load(body.model, **body.settings)
            backend.set_model(names)
        return {"model": names[0]}

    posts.add("/load", "Swap the model", LoadBody, lambda body: DeferredReply(partial(load, body)))

    @app.post("/unload")
    async def unload() -> dict[str, None]:
        async with swapping:
            with conflict_if_refused():
                await engine.unload()
            backend.model = None
        return {"model": None}

    async def load_adapter(body: LoadAdapterBody) -> dict[str, str]:
        name = body.lora_name
        async with swapping:
            check_adapter_names([name], backend.find_model(None).names)
            if name in backend.adapters and not body.load_inplace:
                raise ApiError(
                    f"The adapter {name[:200]!r} is loaded. Set load_inplace to replace it.",
                    "lora_name",
                )
            await engine.add_adapter(name, body.lora_path)
        return {"model": name}

    async def unload_adapter(body: UnloadAdapterBody) -> dict[str, None]:
        if body.lora_name not in backend.adapters:
            raise ApiError(
                f"There is no adapter {body.lora_name[:200]!r}. See /v1/models for those loaded.",
                "lora_name",
                status=404,
                code="model_not_found",
            )
        engine.remove_adapter(body.lora_name)
        return {"model": None}

    posts.add(
        "/v1/load_lora_adapter",
        "Add a LoRA adapter",
        LoadAdapterBody,
        lambda body: DeferredReply(partial(load_adapter, body)),
    )
    posts.add(
        "/v1/unload_lora_adapter",
        "Remove a LoRA adapter",
        UnloadAdapterBody,
        lambda body: DeferredReply(partial(unload_adapter, body)),
    )

    @app.post("/reset_encoder_cache")
    async def reset_encoder_cache() -> dict[str, None]:
        with conflict_if_refused():
            await engine.reset_encoder_cache()
        return {}

    @app.post("/start_profile")
    async def start_profile() -> dict[str, None]:
        with conflict_if_refused():
            await engine.start_profile()
        return {}

    @app.post("/stop_profile")
    async def stop_profile() -> dict[str, str]:
        with conflict_if_refused():
            return {"trace": str(await engine.stop_profile())}
