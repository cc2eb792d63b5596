"""Starting and stopping a profile, and writing its trace."""

from __future__ import annotations

import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from loguru import logger

from bedplate.engine.timeline import Timeline
from bedplate.models.files import write_json
from bedplate.plugin import BedplateError, EngineError, RequestError, Settings
from bedplate.worker.workers import Workers


class Tracer:
    """It lives on the engine's thread. A profile may span sleeps and swaps."""

    def __init__(self, workers: Workers) -> None:
        self.timeline: Timeline | None = None
        self._workers = workers
        self._folder = Path()
        self._about: Mapping[str, Any] = {}
        self._is_scheduled = False

    def start(self, folder: Path | None, settings: Settings) -> None:
        if self.timeline:
            raise EngineError("A profile is being recorded already. Call stop_profile() first.")
        self._folder = prepare_folder(folder or settings.profile_dir)
        self._about = {"device": settings.device, "simulated": settings.simulate}
        timeline = Timeline()
        self._workers.start_profile()
        self.timeline, self._is_scheduled = timeline, False

    def stop(self) -> Path:
        timeline, self.timeline = self.timeline, None
        if timeline is None:
            raise EngineError("No profile is being recorded. Call start_profile() first.")
        events = list(timeline.merged_with(self._workers.stop_profile()))
        trace = {"baseTimeNanoseconds": timeline.origin_ns, "otherData": self._about}
        name = f"bedplate-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}.trace.json"
        path = self._folder / name
        try:
            write_json(path, {"traceEvents": events, **trace})
        except OSError as error:
            raise EngineError(
                f"Cannot write {path}: {error.strerror}. The profile is lost."
            ) from error
        logger.info("Wrote the trace {}", path)
        return path

    def follow_schedule(self, next_step: int, settings: Settings) -> None:
        """Honour `profile_steps`, unless a profile was started by hand. No request suffers."""
        first, last = settings.profile_steps or (-1, -1)
        try:
            if self.timeline and self._is_scheduled and not first <= next_step <= last:
                self.stop()
            if next_step == first and not self.timeline:
                self.start(None, settings)
                self._is_scheduled = True
        except BedplateError as error:
            logger.warning("profile_steps gave no trace: {}", error)

    def close(self) -> None:
        try:
            if self.timeline:
                self.stop()
        except BedplateError as error:
            logger.warning("The unfinished profile gave no trace: {}", error)


def prepare_folder(given: Path | None) -> Path:
    """Find out now, not after the recording, whether a trace can be written there."""
    try:
        folder = (given or Path()).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except (OSError, ValueError, RuntimeError) as error:
        raise RequestError(
            f"Cannot write traces in {given or 'the current folder'}: {error}. "
            "Choose another folder.",
            "folder",
        ) from error
    return folder
