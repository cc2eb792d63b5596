"""What `bedplate plan` shows for several models: the memory, as `serve` would divide it."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from bedplate.cli import EngineFlags
from bedplate_server.api.errors import ApiError
from bedplate_server.config.merge import ModelEntry, configure
from bedplate_server.hosting.pool import ModelPool


def divide(
    sources: Sequence[str], config: Path | None, memory: str | None, flags: EngineFlags
) -> dict[str, Any]:
    """Load each model in turn, and return the division by device, and the models' errors."""
    options, entries = configure(sources, (), config, {"memory": memory} if memory else {}, flags)
    with redirect_stdout(sys.stderr):
        return asyncio.run(_load_all(entries, options.memory))


async def _load_all(entries: Sequence[ModelEntry], memory_bytes: int | None) -> dict[str, Any]:
    pool = ModelPool(entries, memory_bytes, max_restarts=0, always_divides=True)
    assert pool.budget
    devices: dict[str | None, dict[str, Any]] = {}
    try:
        await pool.start()
        for model in pool.models:
            if model.state == "unloaded":  # It is lazy.
                with suppress(ApiError):
                    async with pool.use(model):
                        pass
        for model in [model for model in pool.models if model.preview and not model.error]:
            division: dict[str, Any] = {
                "budget_bytes": pool.budget.size_bytes(model.device),
                "models": [],
            }
            devices.setdefault(model.device, division)["models"].append(
                {
                    "name": model.name,
                    "tasks": sorted(model.tasks),
                    "max_model_len": model.max_model_len,
                    **model.footprint._asdict(),
                    "total_bytes": model.footprint.total_bytes,
                }
            )
    finally:
        await pool.close()
    for each in devices.values():
        total_bytes = sum(model["total_bytes"] for model in each["models"])
        each["budget_bytes"] = each["budget_bytes"] or total_bytes  # Each has a limit of its own.
        each["all_fit"] = total_bytes <= each["budget_bytes"]
    return {"devices": devices, "errors": {x.name: x.error for x in pool.models if x.error}}
