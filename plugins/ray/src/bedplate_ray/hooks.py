"""The plugin's entry point. Ray is imported only when the executor starts."""

from __future__ import annotations

from bedplate.plugin import Config, Manifest, hookimpl
from bedplate.plugin.experimental import Executor
from bedplate_ray.options import RayOptions

manifest = Manifest(contract=1, options=RayOptions)


@hookimpl
def bedplate_executor(config: Config) -> Executor:
    from bedplate_ray.executor import RayExecutor

    return RayExecutor(config)
