"""What the engine's thread works with: the workers, their model, and its requests."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bedplate.engine.dispatcher import Dispatcher
from bedplate.engine.intake import Intake
from bedplate.engine.outputs import Memory
from bedplate.engine.request import Request
from bedplate.engine.saving import SaveOrder, save_checkpoint
from bedplate.engine.speculation import Speculator
from bedplate.engine.tracer import Tracer, prepare_folder
from bedplate.plugin import Config, EngineError, MemoryTag, ModelError, Progress
from bedplate.worker.launch import Launch
from bedplate.worker.plan import ALL_TAGS, Plan
from bedplate.worker.sizing import max_idle_blocks
from bedplate.worker.workers import Workers


class Station:
    """Other threads may read its attributes, and call `need_intake` and `refusal`."""

    dispatcher: Dispatcher
    _config: Config

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self.intake: Intake | None = None
        self.held: frozenset[MemoryTag] = frozenset()
        self._tracer = Tracer(workers)

    def need_intake(self) -> Intake:
        if (intake := self.intake) is None:
            raise _no_model()
        return intake

    def refusal(self, intake: object) -> EngineError | None:
        """Return why a request that this made cannot run now."""
        if self.intake is None:
            return _no_model()
        if intake is not self.intake:
            return EngineError("The model was swapped before this request ran. Send it again.")
        if missing := sorted(ALL_TAGS - self.held):
            return EngineError(
                f"The engine is asleep, without its {' and '.join(missing)}. Call wake() first."
            )
        return None

    def admit(self, requests: Sequence[Request]) -> None:
        self.dispatcher.collect()  # None should go to a replica that is known to be lost.
        for request in requests:
            if refusal := self.refusal(request.intake):
                self.dispatcher.refuse(request, refusal)
            else:
                self.dispatcher.add(request)

    def step(self) -> None:
        dispatcher, settings = self.dispatcher, self._config.settings
        if settings.profile_steps:
            self._tracer.follow_schedule(dispatcher.num_steps, settings)
        dispatcher.timeline = self._tracer.timeline
        dispatcher.step()
        if settings.profile_steps and dispatcher.num_steps > settings.profile_steps[1]:
            self._tracer.follow_schedule(dispatcher.num_steps, settings)

    def start(self, intake: Intake, progress: Progress) -> None:
        speculator = _prepare(intake.launch)
        self._serve(intake, self.workers.start(progress), speculator)

    def load(self, intake: Intake, progress: Progress) -> None:
        launch, speculator = intake.launch, _prepare(intake.launch)
        if changed := intake.fingerprint.first_changed():
            raise ModelError(f"{changed} changed while the load waited its turn. Load it again.")
        with self._changing():
            # Even a load that fails takes the cache away for a while.
            self.dispatcher.forget_prefixes()
            plan = self.workers.load(launch, progress)
            self._serve(intake, plan, speculator)

    def unload(self) -> None:
        with self._changing():
            self.workers.unload()

    def sleep(self, level: int) -> None:
        with self._changing():
            self.workers.sleep(level)

    def wake(self, tags: Collection[MemoryTag], progress: Progress) -> None:
        self.need_intake()
        with self._changing():
            self.workers.wake(tags, progress)

    def memory(self) -> Memory:
        readings, plan = self.workers.memory(), self.intake.plan if self.intake else None
        reading = readings[0]
        return Memory(
            total_bytes=reading.total_bytes,
            free_bytes=reading.free_bytes,
            used_bytes=reading.used_bytes,
            items=tuple(plan.budget.items) if plan else (),
            cache_bytes=plan.cache_bytes if plan and "kv_cache" in self.held else 0,
            ranks=tuple(readings),
        )

    def save(self, order: SaveOrder, progress: Progress) -> None:
        intake = self.need_intake()
        if "weights" not in self.held:
            raise EngineError("The engine is asleep, without its weights. Call wake() first.")
        save_checkpoint(self.workers, intake, order, progress)

    def start_profile(self, folder: Path | None) -> None:
        self._tracer.start(folder, self._config.settings)

    def stop_profile(self) -> Path:
        return self._tracer.stop()

    def close(self) -> None:
        try:
            self._tracer.close()
        finally:
            self.workers.close()

    def _serve(self, intake: Intake, plan: Plan, speculator: Speculator | None) -> None:
        intake.open(plan)
        self._config = plan.config
        in_step = intake.launch.replicas_in_step
        self.dispatcher = Dispatcher(
            plan.config,
            plan.num_blocks,
            self.workers,
            speculator,
            in_step=in_step,
            max_idle_blocks=max_idle_blocks(plan),
        )
        self.held, self.intake = ALL_TAGS, intake

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Whether or not the change succeeds, the workers know best how things then stand."""
        try:
            yield
        finally:
            held = self.workers.held()
            self.held = held or frozenset()
            if held is None:
                self.intake = None
                self.dispatcher = Dispatcher(self._config, 0, self.workers)
            elif "kv_cache" not in held:
                self.dispatcher.forget_prefixes()


def _prepare(launch: Launch) -> Speculator | None:
    """Do what can fail in the driver, before the workers are asked for anything."""
    settings = launch.config.settings
    if settings.profile_steps:
        prepare_folder(settings.profile_dir)
    if settings.speculative is None:
        return None
    return Speculator(launch.config, launch.hooks.drafter(launch.config))


def _no_model() -> EngineError:
    return EngineError("No model is loaded. Call load() first.")
