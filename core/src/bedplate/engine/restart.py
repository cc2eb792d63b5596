"""Starts lost replicas again, while the others serve."""

from __future__ import annotations

from dataclasses import replace

from bedplate.engine.commands import Command
from bedplate.engine.core import EngineCore
from bedplate.executor.multiproc import MultiprocExecutor
from bedplate.plugin import EngineError, ModelError, OutOfMemoryError
from bedplate.worker.phases import ignore_progress
from bedplate.worker.plan import ALL_TAGS
from bedplate.worker.sizing import max_idle_blocks


def restart_replica(core: EngineCore, replica: int) -> None:
    """Load a replica on the caller's thread, and then hand it to the engine's."""
    model, executor = core.need_model(), core.executor
    assert isinstance(executor, MultiprocExecutor)
    inputs = model.inputs

    def check() -> None:
        if core.model is not model or model.awake != ALL_TAGS or core.tracer.timeline:
            raise EngineError("A replica cannot restart during a sleep, a load or a profile.")
        if replica in model.schedulers:
            raise EngineError(f"Replica {replica} is being restarted by another call.")
        if changed := inputs.weights_fingerprint.first_changed():
            raise ModelError(f"{changed} has changed, so the replicas would differ. Call load().")

    def spawn(*_: object) -> MultiprocExecutor:
        check()
        return executor.respawn(replica, inputs.worker_config)

    def adopt(*_: object) -> None:
        check()
        if plans[0].max_model_len < inputs.plan.max_model_len:
            raise OutOfMemoryError(
                f"Replica {replica} has no room for its cache. Free some memory."
            )
        executor.adopt(fresh)
        model.add_replica(replica, plans[0].num_blocks, max_idle_blocks(plans[0]))
        ranks = {each.config.placement.rank: each for each in (*inputs.plan.ranks, *plans)}
        inputs.plan = replace(inputs.plan, ranks=tuple(ranks[rank] for rank in sorted(ranks)))

    # A process dies with the thread that made it, so the engine's own does that.
    fresh = core.send(Command(spawn)).result()
    plans = fresh.start(ignore_progress)
    try:
        core.send(Command(adopt)).result()
    finally:
        fresh.close()
