"""Commands: work for the engine thread that is not a request, such as a sleep or a load.

Each function checks its arguments on the caller's thread, and returns a command to send.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from bedplate.engine.inputs import InputProcessor, Prompt
from bedplate.engine.outputs import Memory
from bedplate.engine.saving import check_save, save_checkpoint
from bedplate.engine.served_model import ServedModel
from bedplate.engine.speculative import Speculator
from bedplate.engine.tracing import Tracer, prepare_folder
from bedplate.engine.validation import as_path
from bedplate.executor.base import create_executor
from bedplate.plugin import EngineError, ModelError, Progress, RequestError
from bedplate.plugin.errors import suggest
from bedplate.worker.config import WorkerConfig
from bedplate.worker.plan import ALL_TAGS, Plan
from bedplate.worker.sizing import max_idle_blocks

if TYPE_CHECKING:
    from bedplate.engine.core import EngineCore

ResultT = TypeVar("ResultT")


class Command(Generic[ResultT]):
    """A function to run on the engine thread, and its future result.

    A caller that stops waiting cancels it: at once or, if it has begun, at its next progress.
    """

    def __init__(
        self,
        work: Callable[[EngineCore, Progress], ResultT],
        progress: Progress | None = None,
        *,
        keeps_order: bool = False,
        needs_idle: bool = False,
    ) -> None:
        self.keeps_order = keeps_order or needs_idle
        """It does not overtake a command that is waiting."""
        self.needs_idle = needs_idle
        """Open requests finish before it, and later ones wait for it."""
        self._work = work
        self._progress = progress
        self._future: Future[ResultT] = Future()
        self._is_abandoned = False

    @property
    def is_cancelled(self) -> bool:
        return self._future.cancelled()

    def run(self, core: EngineCore) -> None:
        if not self._future.set_running_or_notify_cancel():
            return
        progress = cancellable(self._progress, lambda: self._is_abandoned or core.is_closed)
        core.publish()  # Requests that have finished should not wait for a long command.
        try:
            result = self._work(core, progress)
        except BaseException as error:
            core.publish()
            self._future.set_exception(error)
        else:
            core.publish()
            self._future.set_result(result)

    def fail(self, error: EngineError) -> None:
        if self._future.set_running_or_notify_cancel():
            self._future.set_exception(error)

    def result(self) -> ResultT:
        try:
            return self._future.result()
        finally:
            self._abandon()

    async def awaited_result(self) -> ResultT:
        import asyncio  # It would slow the start of every program that does not use it.

        try:
            return await asyncio.wrap_future(self._future)
        finally:
            self._abandon()

    def _abandon(self) -> None:
        self._is_abandoned = True
        self._future.cancel()


def cancellable(progress: Progress | None, is_cancelled: Callable[[], bool]) -> Progress:
    """Return a `Progress` that stops the work by raising, once `is_cancelled()`."""

    def report(task: str, done: int, total: int) -> None:
        if is_cancelled():
            raise EngineError("The call was cancelled.")
        if progress:
            progress(task, done, total)

    return report


def start(inputs: InputProcessor, progress: Progress | None) -> Command[None]:
    def work(core: EngineCore, progress: Progress) -> None:
        core.executor = create_executor(inputs.worker_config, lambda: core.is_closed)
        core.tracer = Tracer(core.executor)
        speculator = _prepare(inputs.worker_config)
        _serve(core, inputs, core.executor.start(progress), speculator)
        if speculator:  # Only now have the plugins prepared for torch.
            speculator.load()

    return Command(work, progress)


def load(inputs: InputProcessor, progress: Progress | None) -> Command[None]:
    def work(core: EngineCore, progress: Progress) -> None:
        new = inputs.worker_config
        speculator = _prepare(new)
        if changed := inputs.fingerprint.first_changed():
            raise ModelError(f"{changed} changed while the load waited its turn. Load it again.")
        if speculator:
            speculator.load()
        with _tracking_memory(core, speculator):
            if core.model:  # Even a load that fails takes the cache away for a while.
                core.model.forget_prefixes()
            arguments = new.config, new.checkpoint, new.model_class
            plans = core.executor.call("load", *arguments, progress=progress)
            _serve(core, inputs, plans, speculator)

    return Command(work, progress, needs_idle=True)


def unload() -> Command[None]:
    def work(core: EngineCore, progress: Progress) -> None:
        with _tracking_memory(core):
            core.executor.call("unload")

    return Command(work, needs_idle=True)


def sleep(level: int) -> Command[None]:
    if isinstance(level, bool) or level not in (1, 2):
        raise RequestError(
            f"There is no sleep level {level!r}. Use 1, which keeps the weights on the host, "
            "or 2, which drops them.",
            "level",
        )

    def work(core: EngineCore, progress: Progress) -> None:
        with _tracking_memory(core):
            core.executor.call("sleep", level)

    return Command(work, needs_idle=True)


def wake(tags: str | Iterable[str] | None, progress: Progress | None) -> Command[None]:
    tags = ALL_TAGS if tags is None else tags
    given = list(tags) if isinstance(tags, Iterable) and not isinstance(tags, str) else [tags]
    if not given:
        raise RequestError("tags is empty. Leave it out to wake everything.", "tags")
    for tag in given:
        if not (isinstance(tag, str) and tag in ALL_TAGS):
            raise RequestError(f"Unknown tag {tag!r}. {suggest(str(tag), ALL_TAGS)}", "tags")

    def work(core: EngineCore, progress: Progress) -> None:
        core.need_model()
        with _tracking_memory(core):
            core.executor.call("wake", ALL_TAGS.intersection(given), progress=progress)

    # It must not overtake a sleep that is waiting for requests to finish.
    return Command(work, progress, keeps_order=True)


def reset_encoder_cache() -> Command[None]:
    def work(core: EngineCore, progress: Progress) -> None:
        for replica, scheduler in core.need_model().schedulers.items():
            if scheduler.images:
                scheduler.images.clear()
                core.executor.call("reset_encoder_cache", replica=replica)

    return Command(work)


def memory() -> Command[Memory]:
    def work(core: EngineCore, progress: Progress) -> Memory:
        readings, model = core.executor.call("memory"), core.model
        return Memory(
            total_bytes=readings[0].total_bytes,
            free_bytes=readings[0].free_bytes,
            used_bytes=readings[0].used_bytes,
            items=tuple(model.inputs.plan.budget.items) if model else (),
            cache_bytes=model.inputs.plan.cache_bytes if model and "kv_cache" in model.awake else 0,
            ranks=tuple(readings),
        )

    return Command(work)


def save(
    path: str | os.PathLike[str],
    pattern: str | None,
    max_size: int | str | None,
    overwrite: bool,
    calibration: Prompt | Sequence[Prompt] | None,
    progress: Progress | None,
) -> Command[None]:
    options = check_save(path, pattern, max_size, overwrite)

    def work(core: EngineCore, progress: Progress) -> None:
        model = core.need_model()
        if "weights" not in model.awake:
            raise EngineError("The engine is asleep, without its weights. Call wake() first.")
        texts = [] if calibration is None else model.inputs.calibration_texts(calibration)
        save_checkpoint(core.executor, model.inputs, options, texts, progress)

    return Command(work, progress, keeps_order=True)


def start_profile(folder: str | os.PathLike[str] | None) -> Command[None]:
    path = None if folder is None else as_path(folder, "folder")
    return Command(lambda core, _: core.tracer.start(path))


def stop_profile() -> Command[Path]:
    return Command(lambda core, _: core.tracer.stop())


def _prepare(worker_config: WorkerConfig) -> Speculator | None:
    """Do what can fail in the driver, before the workers are asked for anything."""
    config = worker_config.config
    if config.settings.profile_steps:
        prepare_folder(config.settings.profile_dir)
    if config.settings.speculative is None:
        return None
    return Speculator(config, worker_config.hooks.drafter(config, worker_config.checkpoint.path))


def _serve(
    core: EngineCore, inputs: InputProcessor, plans: Sequence[Plan], speculator: Speculator | None
) -> None:
    """Take requests for the model that the workers have just loaded."""
    plan, config = plans[0], inputs.worker_config.config
    if config.settings.world_size > 1:
        # The first replica's come last, and so stay.
        handshakes = {key: x for each in plans[::-1] for key, x in each.kv_handshakes.items()}
        plan = replace(plan, config=config, ranks=tuple(plans), kv_handshakes=handshakes)
    inputs.open(plan)
    core.tracer.settings = plan.config.settings
    model = ServedModel(
        inputs,
        plan.config,
        plan.num_blocks,
        core.executor,
        core.outputs,
        speculator=speculator,
        in_lockstep=inputs.worker_config.replicas_in_step,
        max_idle_blocks=max_idle_blocks(plan),
    )
    for replica in core.executor.lost:
        del model.schedulers[replica]
    core.model = model


@contextmanager
def _tracking_memory(core: EngineCore, new: Speculator | None = None) -> Iterator[None]:
    """Ask the workers afterwards what they hold, whether or not the change succeeded."""
    old = core.model.speculator if core.model else None
    try:
        yield
    finally:
        held = core.executor.call("held")[0]
        if held is None:
            core.model = None
        elif core.model:
            core.model.awake = held
            if "kv_cache" not in held:
                core.model.forget_prefixes()
        serving = core.model.speculator if core.model and held == ALL_TAGS else None
        for speculator in filter(None, (old, new)):
            speculator.follow(is_awake=speculator is serving)
