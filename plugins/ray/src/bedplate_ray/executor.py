"""The executor that runs workers on a Ray cluster."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack

from bedplate.plugin import Config, Progress
from bedplate.plugin.experimental import Executor, Spawn, WorkerProcess
from bedplate_ray.connection import connection
from bedplate_ray.options import RayOptions


class RayExecutor(Executor):
    """Joins a Ray cluster, or starts a local one, and places one worker on it for each rank."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._cleanup = ExitStack()

    def start(self, count: int, spawn: Spawn, progress: Progress) -> Sequence[WorkerProcess]:
        options = self._config.options(RayOptions)
        self._cleanup.enter_context(connection.using(options.address, options.wait_seconds))
        # Imported late: the connection must be the first to import Ray.
        from bedplate_ray.placing import place_workers

        # On a local cluster, workers get the same environment as under `mp`, without Ray's limit on
        # threads.
        ours = {"OMP_NUM_THREADS": str(os.cpu_count() or 1), **os.environ}
        variables = ours if connection.is_local else {}
        return place_workers(self._config, count, spawn, variables, progress, self._cleanup)

    def close(self) -> None:
        self._cleanup.close()
