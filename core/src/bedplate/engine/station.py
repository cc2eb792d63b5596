"""What the engine's thread works with: a worker, the model on it, and that model's batcher."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bedplate.engine.batcher import Batcher
from bedplate.engine.intake import Intake
from bedplate.engine.outputs import Memory
from bedplate.engine.request import Request
from bedplate.engine.saving import SaveOrder, save_checkpoint
from bedplate.engine.speculation import Speculator
from bedplate.engine.tracer import Tracer, prepare_folder
from bedplate.plugin import Config, EngineError, MemoryTag, ModelError, Progress
from bedplate.worker.executor import Executor
from bedplate.worker.launch import Launch
from bedplate.worker.plan import ALL_TAGS, Plan


class Station:
    """Other threads may read its attributes, and call `need_intake` and `refusal`."""

    batcher: Batcher
    _config: Config

    def __init__(self, worker: Executor) -> None:
        self.worker = worker
        self.intake: Intake | None = None
        self.held: frozenset[MemoryTag] = frozenset()
        self._tracer = Tracer(worker)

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
        for request in requests:
            if refusal := self.refusal(request.intake):
                self.batcher.refuse(request, refusal)
            else:
                self.batcher.add([request])

    def step(self) -> None:
        batcher, settings = self.batcher, self._config.settings
        if settings.profile_steps:
            self._tracer.follow_schedule(batcher.num_steps, settings)
        batcher.timeline = self._tracer.timeline
        batcher.step()
        if settings.profile_steps and batcher.num_steps > settings.profile_steps[1]:
            self._tracer.follow_schedule(batcher.num_steps, settings)

    def start(self, intake: Intake, progress: Progress) -> None:
        speculator = _prepare(intake.launch)
        self._serve(intake, self.worker.start(progress), speculator)

    def load(self, intake: Intake, progress: Progress) -> None:
        launch, speculator = intake.launch, _prepare(intake.launch)
        if changed := intake.fingerprint.first_changed():
            raise ModelError(f"{changed} changed while the load waited its turn. Load it again.")
        with self._changing():
            # Even a load that fails takes the cache away for a while.
            self.batcher.forget_prefixes()
            plan = self.worker.load(launch.config, launch.folder, launch.model_class, progress)
            self._serve(intake, plan, speculator)

    def unload(self) -> None:
        with self._changing():
            self.worker.unload()

    def sleep(self, level: int) -> None:
        with self._changing():
            self.worker.sleep(level)

    def wake(self, tags: Collection[MemoryTag], progress: Progress) -> None:
        self.need_intake()
        with self._changing():
            self.worker.wake(tags, progress)

    def memory(self) -> Memory:
        reading, plan = self.worker.memory(), self.intake.plan if self.intake else None
        return Memory(
            total_bytes=reading.total_bytes,
            free_bytes=reading.free_bytes,
            used_bytes=reading.used_bytes,
            items=tuple(plan.budget.items) if plan else (),
            cache_bytes=plan.cache_bytes if plan and "kv_cache" in self.held else 0,
        )

    def save(self, order: SaveOrder, progress: Progress) -> None:
        intake = self.need_intake()
        if "weights" not in self.held:
            raise EngineError("The engine is asleep, without its weights. Call wake() first.")
        save_checkpoint(self.worker, intake, order, progress)

    def start_profile(self, folder: Path | None) -> None:
        self._tracer.start(folder, self._config.settings)

    def stop_profile(self) -> Path:
        return self._tracer.stop()

    def close(self) -> None:
        try:
            self._tracer.close()
        finally:
            self.worker.close()

    def _serve(self, intake: Intake, plan: Plan, speculator: Speculator | None) -> None:
        intake.open(plan)
        self._config = plan.config
        self.batcher = Batcher(plan.config, plan.num_blocks, self.worker.run, speculator)
        self.held, self.intake = ALL_TAGS, intake

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Whether or not the change succeeds, the worker knows best how things then stand."""
        try:
            yield
        finally:
            held = self.worker.held()
            self.held = held or frozenset()
            if held is None:
                self.intake = None
                self.batcher = Batcher(self._config, 0, self.worker.run)
            elif "kv_cache" not in held:
                self.batcher.forget_prefixes()


def _prepare(launch: Launch) -> Speculator | None:
    """Do what can fail in the driver, before the worker is asked for anything."""
    settings = launch.config.settings
    if settings.profile_steps:
        prepare_folder(settings.profile_dir)
    make_drafter = launch.hooks.drafter(launch.config)
    return Speculator(launch.config, make_drafter) if make_drafter else None


def _no_model() -> EngineError:
    return EngineError("No model is loaded. Call load() first.")
