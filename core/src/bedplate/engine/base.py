"""What the blocking API and the API for asyncio have in common."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bedplate.checkpoint.adapters import AdapterPaths
from bedplate.engine import commands
from bedplate.engine.core import EngineCore
from bedplate.engine.generation import Generation
from bedplate.engine.inputs import InputProcessor
from bedplate.engine.outputs import Delta, Output, Stats
from bedplate.plugin import Progress, Task
from bedplate.worker.config import configure_swap, configure_worker
from bedplate.worker.phases import ignore_progress
from bedplate.worker.plan import ALL_TAGS, Plan


class BaseEngine:
    """The base of `Engine` and `AsyncEngine`: the constructor, and the members that never wait."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        adapters: AdapterPaths | None = None,
        plugins: Sequence[object] = (),
        options: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
        reads_environment: bool = True,
        **settings: Any,
    ) -> None:
        """Load `model`, a hub name or a path. `settings` are the fields of `Settings`.

        `adapters` gives LoRA adapters, each as a name and a hub name or path. `plugins` adds plugin
        objects to the installed ones, and `options` sets plugins' own options. `progress` hears of
        downloading and loading, on any thread. Unless `reads_environment`, the `BEDPLATE_*`
        variables are ignored.
        """
        progress = progress or ignore_progress
        self._first_model, self._first_settings = model, settings
        self._reads_environment = reads_environment
        config = configure_worker(
            model,
            settings,
            options=options or {},
            plugins=plugins,
            progress=progress,
            reads_environment=reads_environment,
            adapters=adapters,
        )
        self._first_config, self._first_adapters = (
            replace(config, adapters={}),
            dict(adapters or {}),
        )
        self._core = EngineCore()
        self._core.start(commands.start(InputProcessor(config), progress))
        # It does not wait: the collector may run it on any thread, under any lock.
        weakref.finalize(self, self._core.stop)

    @property
    def plan(self) -> Plan:
        """What was decided at start-up: the device, the settings, the memory."""
        return self._inputs.plan

    @property
    def tasks(self) -> frozenset[Task]:
        """What the model can do: "generate", "embed", "classify" or "score"."""
        return self._inputs.tasks

    @property
    def has_chat_template(self) -> bool:
        """Whether the checkpoint says how to lay out a conversation, as `chat` needs."""
        return self._inputs.has_chat_template

    @property
    def vocabulary(self) -> Sequence[bytes] | None:
        """The UTF-8 that each token id adds to a text, or None without a tokenizer."""
        return self._inputs.vocabulary

    @property
    def adapters(self) -> Mapping[str, str]:
        """The LoRA adapters that a request can ask for: by name, a SHA-256 of the values."""
        return {name: each.digest.hex() for name, each in self._inputs.adapters.copy().items()}

    def remove_adapter(self, name: str) -> None:
        """Forget an adapter. The requests that already have it finish with it."""
        self._inputs.remove_adapter(name)

    @property
    def closed(self) -> bool:
        """Whether `close` or a failed step has ended the engine."""
        return self._core.is_closed

    @property
    def asleep(self) -> bool:
        """Whether there is a model, but it lacks its weights or its cache."""
        model = self._core.model
        return model is not None and model.awake != ALL_TAGS

    def stats(self) -> Stats:
        """Return the load and the totals. It never waits, so it may be a step behind."""
        return replace(self._core.stats, counters=self._core.executor.counters)

    @property
    def _inputs(self) -> InputProcessor:
        return self._core.need_model().inputs

    @property
    def _ready_inputs(self) -> InputProcessor:
        """The input processor, if its requests could run now."""
        self._core.check_open()
        model = self._core.need_model()
        if refusal := model.refusal(model.inputs):
            raise refusal
        return model.inputs

    def _add_adapter(
        self, name: str, path: str | os.PathLike[str], progress: Progress | None
    ) -> None:
        self._core.check_open()
        self._inputs.add_adapter(name, path, progress or ignore_progress)

    def _restart_replicas(self) -> None:
        from bedplate.engine.restart import restart_replica  # Most engines have one process.

        for replica in list(self._core.executor.lost):
            restart_replica(self._core, replica)

    def _prepare_load(
        self,
        model: str | os.PathLike[str],
        adapters: AdapterPaths | None,
        options: Mapping[str, Any] | None,
        settings: Mapping[str, Any],
        progress: Progress | None,
    ) -> InputProcessor:
        """Find, check and download a model, while the present one serves."""
        self._core.check_open()
        inherited = self._first_settings
        if model != self._first_model:
            inherited = inherited | {"revision": None, "chat_template": None}
        elif adapters is None:
            adapters = self._first_adapters
        settings, progress = {**inherited, **settings}, progress or ignore_progress
        first = self._first_config
        if loaded := self._core.model:
            kept = loaded.inputs.worker_config.config.plugin_options
            first = replace(first, config=replace(first.config, plugin_options=kept))
        config = configure_swap(
            first,
            model,
            settings,
            progress,
            options=options,
            reads_environment=self._reads_environment,
            adapters=adapters,
        )
        return InputProcessor(config)


class BaseStream:
    """The state of a streamed request, on its caller's side."""

    def __init__(self, engine: BaseEngine) -> None:
        self._engine = engine  # An open stream keeps its engine alive.
        self._core = engine._core
        self._request: Generation | None = None
        self._is_over = False
        self.output: Output | None = None
        """The whole answer, once iteration has run to its end."""

    def _accept(self, output: Any) -> Delta | None:
        """Return the next delta, or None at the end."""
        if isinstance(output, Delta):
            return output
        self._is_over = True
        if isinstance(output, Exception):
            raise output
        self.output = output
        return None

    def _abort(self) -> None:
        if self._request and not self._is_over:
            self._core.abort([self._request])
        self._is_over = True

    def __del__(self) -> None:
        self._abort()
