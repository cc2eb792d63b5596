"""`preview`: what an engine would make of a model, found without loading its weights."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bedplate.checkpoint.adapters import AdapterPaths
from bedplate.plugin import Config, Progress, Task
from bedplate.worker.config import configure_worker
from bedplate.worker.phases import ignore_progress


@dataclass(frozen=True, kw_only=True)
class Preview:
    """A model's settled config, its tasks, and the size of its checkpoint."""

    config: Config
    tasks: frozenset[Task]
    checkpoint_bytes: int


def preview(
    model: str | os.PathLike[str],
    *,
    adapters: AdapterPaths | None = None,
    options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Preview:
    """Download a model and check it against these arguments, as `Engine` would. Use no device."""
    found = configure_worker(
        model,
        settings,
        options=options or {},
        plugins=(),
        progress=progress or ignore_progress,
        adapters=adapters,
    )
    size_bytes = sum(path.stat().st_size for path in found.checkpoint.files())
    return Preview(config=found.config, tasks=found.tasks, checkpoint_bytes=size_bytes)
