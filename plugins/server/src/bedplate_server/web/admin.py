"""The routes that `--enable-admin` adds: sleep, wake, model swap, adapters and profiling."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Annotated, Any

from fastapi import FastAPI, Query
from pydantic import Field

from bedplate import EngineError, OutOfMemoryError
from bedplate_server.api.backend import Backend, check_adapter_names
from bedplate_server.api.bodies import Body, BodyT
from bedplate_server.api.errors import ApiError
from bedplate_server.api.record import current_record
from bedplate_server.hosting.model import HostedModel
from bedplate_server.hosting.pool import ModelPool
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


def add_admin_routes(app: FastAPI, posts: PostRoutes, pool: ModelPool) -> None:
    """With several models, each route takes the query parameter `model`."""
    # Concurrent swaps must update the served name in the same order as the model.
    swapping = asyncio.Lock()

    @asynccontextmanager
    async def using(name: str | None) -> AsyncIterator[Backend]:
        """Yield a model's backend. Reply 409 if a live engine cannot do this in its state."""
        model = pool.find(name)
        current_record().model = model.name
        async with pool.use(model) as backend:
            try:
                yield backend
            except (EngineError, OutOfMemoryError) as error:
                if backend.engine.closed:
                    raise
                raise ApiError(str(error), status=409) from error

    def add_post(
        path: str,
        summary: str,
        kind: type[BodyT],
        work: Callable[[BodyT, str | None], Awaitable[Any]],
    ) -> None:
        def prepare(body: BodyT, _: object) -> DeferredReply:
            return DeferredReply(lambda request: work(body, request.query_params.get("model")))

        posts.add(path, summary, kind, prepare)

    def room_for(model: HostedModel) -> AbstractAsyncContextManager[None]:
        return pool.budget.room_for(model) if pool.budget else nullcontext()

    def check_free(names: Sequence[str], owner: HostedModel) -> None:
        others = [each for each in pool.models if each is not owner]
        for name in {x for each in others for x in (*each.names, *each.flags.adapters)} & {*names}:
            raise ApiError(f"{name[:200]!r} is a name of another model. Choose another.")

    @app.get("/is_sleeping")
    async def is_sleeping(model: str | None = None) -> dict[str, bool]:
        return {"is_sleeping": pool.find(model).shown_state == "asleep"}

    @app.post("/sleep")
    async def sleep(level: int = 1, model: str | None = None) -> dict[str, bool]:
        async with using(model) as backend:
            await backend.engine.sleep(level)
        return await is_sleeping(model)

    @app.post("/wake_up")
    async def wake_up(
        tags: Annotated[list[str] | None, Query()] = None, model: str | None = None
    ) -> dict[str, bool]:
        async with using(model) as backend, room_for(pool.find(model)):
            await backend.engine.wake(tags)
        return await is_sleeping(model)

    async def load(body: LoadBody, name: str | None) -> dict[str, str]:
        for key in body.settings.keys() & {"self", "model", "progress", "adapters", "options"}:
            raise ApiError(f"Unknown setting {key!r}. Leave it out.", "settings")
        if body.settings.get("chat_template") is not None:
            # Any file is a valid template, so /tokenize would reveal the file's text.
            raise ApiError(
                "A request cannot name a file as chat_template. Start the server with "
                "--chat-template, or put a chat_template.jinja in the model's folder.",
                "settings",
            )
        model = pool.find(name)
        usual = model.entry.names if model.entry.has_given_names else [body.model]
        names = [body.served_model_name] if body.served_model_name else usual
        async with swapping, using(name):
            check_free(names, model)
            async with room_for(model):
                await model.swap(body.model, body.settings, names)
        return {"model": names[0]}

    @app.post("/unload")
    async def unload(model: str | None = None) -> dict[str, None]:
        async with swapping, using(model) as backend:
            await backend.engine.unload()
            backend.model = None
        return {"model": None}

    async def load_adapter(body: LoadAdapterBody, base: str | None) -> dict[str, str]:
        name, model = body.lora_name, pool.find(base, "generate")
        async with swapping, pool.use(model) as backend:
            check_adapter_names([name], backend.find_model(None).names)
            check_free([name], model)
            if name in backend.adapters and not body.load_inplace:
                raise ApiError(
                    f"The adapter {name[:200]!r} is loaded. Set load_inplace to replace it.",
                    "lora_name",
                )
            await backend.engine.add_adapter(name, body.lora_path)
            model.note_adapter(name, body.lora_path)
        return {"model": name}

    async def unload_adapter(body: UnloadAdapterBody, _: str | None) -> dict[str, None]:
        name = body.lora_name
        if not (model := next((x for x in pool.models if name in x.flags.adapters), None)):
            raise ApiError(
                f"There is no adapter {name[:200]!r}. See /v1/models for those loaded.",
                "lora_name",
                status=404,
                code="model_not_found",
            )
        async with pool.use(model) as backend:
            backend.engine.remove_adapter(name)
            model.note_adapter(name, None)
        return {"model": None}

    add_post("/load", "Swap the model", LoadBody, load)
    add_post("/v1/load_lora_adapter", "Add a LoRA adapter", LoadAdapterBody, load_adapter)
    add_post("/v1/unload_lora_adapter", "Remove a LoRA adapter", UnloadAdapterBody, unload_adapter)

    @app.post("/reset_encoder_cache")
    async def reset_encoder_cache(model: str | None = None) -> dict[str, None]:
        async with using(model) as backend:
            await backend.engine.reset_encoder_cache()
        return {}

    @app.post("/start_profile")
    async def start_profile(model: str | None = None) -> dict[str, None]:
        async with using(model) as backend:
            await backend.engine.start_profile()
        return {}

    @app.post("/stop_profile")
    async def stop_profile(model: str | None = None) -> dict[str, str]:
        async with using(model) as backend:
            return {"trace": str(await backend.engine.stop_profile())}
