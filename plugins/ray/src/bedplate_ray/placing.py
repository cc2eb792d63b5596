"""Reserves a placement group with one bundle for each rank, and starts a worker in each."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from bedplate.plugin import Config, DeviceError, Progress
from bedplate.plugin.experimental import Spawn, WorkerProcess
from bedplate_ray.options import VISIBILITY, RayOptions, card_resource
from bedplate_ray.relay import Relay, RelayedProcess

_POLL_S = 0.2
_ACTOR_START_S = 60
_CALLS_AT_ONCE = 3  # send, receive and end


def place_workers(
    config: Config,
    count: int,
    spawn: Spawn,
    variables: Mapping[str, str],
    progress: Progress,
    cleanup: ExitStack,
) -> Sequence[WorkerProcess]:
    """Start `count` workers, and return them in rank order. `cleanup` releases their bundles."""
    options, resource = config.options(RayOptions), card_resource(config)
    variable = VISIBILITY.get(resource or "")
    bundle = {"CPU": options.cpus_per_rank, **({resource: 1.0} if resource else {})}
    timeout_s = max(options.wait_seconds, _ACTOR_START_S)
    try:
        group = ray.util.placement_group([bundle] * count, options.strategy)
        cleanup.callback(ray.util.remove_placement_group, group)
        _wait_for_placement(group, bundle, count, options, progress)
        actors = [_make_actor(group, index, bundle) for index in range(count)]
        places = ray.get([actor.locate.remote(variable) for actor in actors], timeout=timeout_s)
        # Neighbouring ranks talk most, so those of one machine are numbered together.
        order = sorted(range(count), key=lambda index: places[index][:2])
        pending = []
        for index in order:
            # A rank must see its neighbours' cards too, and picks its own by its local rank.
            cards = ",".join(places[n][2] for n in order if places[n][:2] == places[index][:2])
            visible = {variable: cards} if variable and places[index][2] else {}
            pending.append(actors[index].start.remote(spawn, {**variables, **visible}))
        pids = ray.get(pending, timeout=timeout_s)
    except (RayError, ValueError) as error:
        reason = str(error).strip().splitlines()[-1].rstrip(".")
        raise DeviceError(
            f"Ray could not start the workers: {reason}. Check that every node has the same "
            "versions of Python, Ray and Bedplate."
        ) from error
    return [
        RelayedProcess(actors[index], pid, "{} at {}".format(*places[index]), places[index][1])
        for index, pid in zip(order, pids, strict=True)
    ]


def _wait_for_placement(
    group: Any, bundle: Mapping[str, float], count: int, options: RayOptions, progress: Progress
) -> None:
    deadline = time.monotonic() + options.wait_seconds
    while ray.util.placement_group_table(group)["state"] != "CREATED":
        if time.monotonic() > deadline:
            free = ray.available_resources()
            wanted = " and ".join(f"{amount:g} {name}" for name, amount in bundle.items())
            offered = " and ".join(f"{free.get(name, 0):g} {name}" for name in bundle)
            raise DeviceError(
                f"Ray found no room in {options.wait_seconds:g} s for {count} ranks of {wanted} "
                f"each, as {options.strategy}. The cluster has {offered} free. Add nodes, use "
                "fewer ranks, or raise ray.wait_seconds."
            )
        progress("Waiting for Ray", 0, 1)
        time.sleep(_POLL_S)
    progress("Waiting for Ray", 1, 1)


def _make_actor(group: Any, index: int, bundle: Mapping[str, float]) -> Any:
    return (
        ray.remote(Relay)
        .options(
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU", 0),
            resources={name: n for name, n in bundle.items() if name not in ("CPU", "GPU")},
            max_concurrency=_CALLS_AT_ONCE,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        )
        .remote()
    )
