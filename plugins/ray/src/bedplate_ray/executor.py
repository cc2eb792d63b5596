"""The executor: it joins a cluster, and has the workers placed there."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack

from bedplate.plugin import Config, Progress
from bedplate.plugin.experimental import Executor, Spawn, WorkerProcess
from bedplate_ray.connection import connection
from bedplate_ray.options import RayOptions


class RayExecutor(Executor):
    def __init__(self, config: Config) -> None:
        self._config = config
        self._undo = ExitStack()

    def start(self, count: int, spawn: Spawn, progress: Progress) -> Sequence[WorkerProcess]:
        options = self._config.options(RayOptions)
        self._undo.enter_context(connection.using(options.address, options.wait_seconds))
        from bedplate_ray.placing import place_workers  # The connection imports Ray first.

        # On a cluster of our own, workers get the environment that `mp` gives, and not Ray's
        # limit on threads.
        ours = {"OMP_NUM_THREADS": str(os.cpu_count() or 1), **os.environ}
        variables = ours if connection.is_local else {}
        return place_workers(self._config, count, spawn, variables, progress, self._undo)

    def close(self) -> None:
        self._undo.close()
