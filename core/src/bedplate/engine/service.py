"""What `Engine` and `AsyncEngine` share: the loop, and the checking and sending of errands."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bedplate.engine.errand import Errand
from bedplate.engine.intake import Intake
from bedplate.engine.loop import Loop
from bedplate.engine.outputs import Memory
from bedplate.engine.saving import check_save
from bedplate.engine.validation import as_path
from bedplate.plugin import Progress, RequestError
from bedplate.plugin.errors import suggest
from bedplate.worker.launch import prepare_launch, prepare_swap
from bedplate.worker.phases import ignore_progress
from bedplate.worker.plan import ALL_TAGS


class Service:
    """Its methods run in callers' threads. The loop stops once nothing refers to this."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        settings: Mapping[str, Any],
        plugins: Sequence[object],
        options: Mapping[str, Any] | None,
        progress: Progress | None,
    ) -> None:
        progress = progress or ignore_progress
        self._first = prepare_launch(
            model, settings, options=options or {}, plugins=plugins, progress=progress
        )
        self._model, self._settings = model, dict(settings)
        self.loop = Loop(Intake(self._first), progress)
        # It does not wait: the collector may run it on any thread, under any lock.
        weakref.finalize(self, self.loop.stop)

    @property
    def intake(self) -> Intake:
        return self.loop.station.need_intake()

    @property
    def accepting(self) -> Intake:
        """The intake, if its requests could run now."""
        self.loop.check_open()
        intake = self.intake
        if refusal := self.loop.station.refusal(intake):
            raise refusal
        return intake

    @property
    def is_asleep(self) -> bool:
        station = self.loop.station
        return station.intake is not None and station.held != ALL_TAGS

    def memory(self) -> Errand[Memory]:
        return self.loop.send(Errand(lambda station, _: station.memory()))

    def sleep(self, level: int) -> Errand[None]:
        if isinstance(level, bool) or level not in (1, 2):
            raise RequestError(
                f"There is no sleep level {level!r}. Use 1, which keeps the weights on the host, "
                "or 2, which drops them.",
                "level",
            )
        return self.loop.send(Errand(lambda station, _: station.sleep(level), needs_quiet=True))

    def wake(self, tags: str | Iterable[str] | None, progress: Progress | None) -> Errand[None]:
        tags = ALL_TAGS if tags is None else tags
        given = list(tags) if isinstance(tags, Iterable) and not isinstance(tags, str) else [tags]
        if not given:
            raise RequestError("tags is empty. Leave it out to wake everything.", "tags")
        for tag in given:
            if not (isinstance(tag, str) and tag in ALL_TAGS):
                raise RequestError(f"Unknown tag {tag!r}. {suggest(str(tag), ALL_TAGS)}", "tags")
        wanted = ALL_TAGS.intersection(given)
        # It must not overtake a sleep that is waiting for requests to finish.
        return self.loop.send(
            Errand(lambda station, report: station.wake(wanted, report), progress, in_turn=True)
        )

    def prepare(
        self, model: str | os.PathLike[str], settings: Mapping[str, Any], progress: Progress | None
    ) -> Intake:
        """Find and check a model, and download it, while the present one serves."""
        self.loop.check_open()
        inherited = self._settings
        if model != self._model:
            inherited = inherited | {"revision": None, "chat_template": None}
        return Intake(
            prepare_swap(self._first, model, {**inherited, **settings}, progress or ignore_progress)
        )

    def load(self, intake: Intake, progress: Progress | None) -> Errand[None]:
        return self.loop.send(
            Errand(lambda station, report: station.load(intake, report), progress, needs_quiet=True)
        )

    def unload(self) -> Errand[None]:
        return self.loop.send(Errand(lambda station, _: station.unload(), needs_quiet=True))

    def start_profile(self, folder: str | os.PathLike[str] | None) -> Errand[None]:
        path = None if folder is None else as_path(folder, "folder")
        return self.loop.send(Errand(lambda station, _: station.start_profile(path)))

    def stop_profile(self) -> Errand[Path]:
        return self.loop.send(Errand(lambda station, _: station.stop_profile()))

    def save(
        self,
        path: str | os.PathLike[str],
        pattern: str | None,
        max_size: int | str | None,
        overwrite: bool,
        progress: Progress | None,
    ) -> Errand[None]:
        order = check_save(path, pattern, max_size, overwrite)
        return self.loop.send(
            Errand(lambda station, report: station.save(order, report), progress, in_turn=True)
        )
