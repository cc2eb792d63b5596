"""The executor's options, and the Ray resource that each rank needs."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from bedplate.plugin import Config, Options

_RESOURCES = {"cuda": "GPU", "hpu": "HPU", "npu": "NPU", "npu310p": "NPU"}
VISIBILITY = {
    "GPU": "CUDA_VISIBLE_DEVICES",
    "HPU": "HABANA_VISIBLE_MODULES",
    "NPU": "ASCEND_RT_VISIBLE_DEVICES",
}
"""For each resource, the environment variable in which Ray lists an actor's cards."""


class RayOptions(Options):
    """The `ray.*` options."""

    address: str | None = Field(
        None,
        description="A cluster, as host:port or auto. Default: RAY_ADDRESS, or a local one.",
    )
    resource: str | None = Field(
        None, min_length=1, description="The Ray resource that is one card. Default: the device's."
    )
    cpus_per_rank: float = Field(1, gt=0, le=4096, description="CPUs that each rank reserves.")
    strategy: Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"] = Field(
        "PACK", description="How the placement group lays ranks over nodes."
    )
    wait_seconds: float = Field(
        60, gt=0, le=1e6, description="Longest wait for the cluster, and for room in it."
    )


def card_resource(config: Config) -> str | None:
    """Return the name of the Ray resource that stands for one card, or None if none is needed."""
    usual = None if config.settings.simulate else _RESOURCES.get(str(config.settings.device))
    return config.options(RayOptions).resource or usual
