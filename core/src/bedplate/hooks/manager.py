"""The typed facade: the only place that calls a hook."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar, cast

from bedplate.hooks import defaults
from bedplate.hooks.guard import Guard
from bedplate.hooks.loader import Plugin, new_manager
from bedplate.plugin import (
    Adjustment,
    Cache,
    Config,
    Device,
    Model,
    ModelError,
    ModelSpec,
    Placement,
    PluginError,
    Probe,
    ReplyFormat,
    SettingsError,
    hookspecs,
)
from bedplate.plugin.errors import suggest
from bedplate.plugin.experimental import (
    AdapterCheckpoint,
    Drafter,
    Executor,
    KvConnector,
    PoolingConfig,
    Remote,
    Repository,
)
from bedplate.plugin.experimental import hookspecs as experimental

_P = ParamSpec("_P")
_T = TypeVar("_T")

NAMING_SETTINGS = {
    "speculative": ("bedplate_drafter", "drafter"),
    "executor": ("bedplate_executor", "executor"),
    "kv_connector": ("bedplate_kv_connector", "KV connector"),
}
"""The settings that name a plugin, each with the plugin's hook and its noun in messages."""
CORE_EXECUTORS = ("in-process", "mp")


class Hooks:
    """Calls the hooks of `plugins`, which run from the device, innermost, to the outermost add-on.

    Guards have checked every answer, which is what makes the types here true. Lists come back
    innermost first, the reverse of pluggy's order, so that a later entry overrides an earlier.
    """

    def __init__(self, plugins: Sequence[Plugin], *, wrappers: bool = True) -> None:
        self.plugins = plugins
        manager = new_manager()
        # Of the `trylast` implementations, the last to be registered is asked last.
        guards = [
            Guard(plugin, getattr(manager.hook, name), impl).as_hookimpl()
            for plugin in sorted(plugins, key=lambda plugin: plugin.is_default)
            for name, impl in plugin.impls
            if not plugin.error and (wrappers or not impl.wrapper)
        ]
        # As one object, which is much quicker. pluggy registers its members in order of name.
        manager.register(SimpleNamespace(**{f"g{n:06}": each for n, each in enumerate(guards)}))
        manager.register(defaults)
        self._hook = manager.hook

        # These hooks need no more than their specs' signatures.
        self.checkpoint = self._one(experimental.bedplate_checkpoint)
        self.describe_model = self._optional(experimental.bedplate_describe_model)
        self.tokenizer = self._optional(experimental.bedplate_tokenizer)
        self.chat = self._optional(experimental.bedplate_chat)
        self.vision = self._optional(experimental.bedplate_vision)
        self.calibrate = self._optional(experimental.bedplate_calibrate)
        self.init_device = self._one(hookspecs.bedplate_init_device)
        self.ops = self._one(hookspecs.bedplate_ops)
        self.wrap_graph = self._one(hookspecs.bedplate_wrap_graph)
        self.cache_cost = self._one(hookspecs.bedplate_cache_cost)
        self.determine_memory = self._one(hookspecs.bedplate_determine_memory)
        self.allocate_cache = self._one(hookspecs.bedplate_allocate_cache)
        self.limit_memory = self._all(hookspecs.bedplate_limit_memory)
        self.warm_up = self._all(hookspecs.bedplate_warm_up)
        self.shard_metadata = self._all(hookspecs.bedplate_shard_metadata)
        self.logits_processors = self._all(hookspecs.bedplate_logits_processor)

    def implementers(self, hook_name: str) -> list[str]:
        """Return the names of the working plugins that answer or wrap a hook."""
        return [p.name for p in self.plugins if p.implements(hook_name) and not p.error]

    def explain_absence(self, name: str, need: str) -> str:
        """Return the message for something that needs a built-in plugin which did not answer."""
        return (
            f"{need} needs the plugin {name!r}, which is not active. Take it out of "
            "`disabled_plugins`, or reinstall bedplate-core."
        )

    def probe(self) -> Probe | None:
        """Return the device's probe, or None if its plugin failed; its `error` says how."""
        return cast("Probe | None", self._hook.bedplate_probe())

    def models(self) -> dict[str, type[Model]]:
        answers = reversed(self._hook.bedplate_models())
        return {name: model for answer in answers for name, model in answer.items()}

    def reply_formats(self) -> list[ReplyFormat]:
        """Return all plugins' formats, in the order in which to try them."""
        return [each for answer in self._hook.bedplate_reply_formats() for each in answer]

    def remote(self, name: str) -> Remote | None:
        answer = self._optional(experimental.bedplate_remote)(name)
        if answer or "builtin-hub" in self.implementers("bedplate_remote"):
            return answer
        absence = self.explain_absence("builtin-hub", "A hub name")
        raise ModelError(f"There is no folder or file {name!r}. {absence}")

    def pooling(self, model: ModelSpec, folder: Path) -> PoolingConfig:
        if answer := self._optional(experimental.bedplate_pooling)(model, folder):
            return answer
        raise SettingsError(self.explain_absence("builtin-pooling", "An embedding model"))

    def adapter(self, repository: Repository) -> AdapterCheckpoint:
        if answer := self._optional(experimental.bedplate_adapter)(repository):
            return answer
        raise SettingsError(self.explain_absence("builtin-peft", "An adapter"))

    def adjust_config(self, config: Config) -> list[Adjustment]:
        answers = reversed(self._hook.bedplate_adjust_config(config=config))
        return [adjustment for answer in answers for adjustment in answer]

    def environment(self, config: Config, placement: Placement) -> dict[str, str]:
        merged: dict[str, str] = {}
        for answer in self._hook.bedplate_environment(config=config, placement=placement):
            for name, value in answer.items():
                if merged.setdefault(name, value) != value:
                    names = self.implementers("bedplate_environment")
                    raise SettingsError(
                        f"The plugins {' and '.join(names)} want different values for {name}: "
                        f"{merged[name]!r} and {value!r}. Disable one of them."
                    )
        return merged

    def allocate_temporary_cache(self, config: Config, device: Device) -> Cache:
        """Return a cache with no blocks. Wrappers are bypassed, so they see only the real one."""
        return Hooks(self.plugins, wrappers=False).allocate_cache(config, device, num_blocks=0)

    def find_named(self, setting: str, name: str) -> Plugin:
        """Return the plugin that one of `NAMING_SETTINGS` asks for."""
        hook, noun = NAMING_SETTINGS[setting]
        offered = {p.name: p for p in self.plugins if p.answers(hook) and not p.error}
        if name not in offered:
            known = [*offered, *(CORE_EXECUTORS if setting == "executor" else ())]
            raise SettingsError(
                f"No {noun} named {name!r} is installed and enabled. {suggest(name, known)}"
            )
        return offered[name]

    def drafter(self, config: Config, checkpoint: Path) -> Callable[[], Drafter]:
        answer = self._ask_named("speculative", config, checkpoint=checkpoint)
        return cast("Callable[[], Drafter]", answer)

    def executor(self, config: Config) -> Executor:
        return cast(Executor, self._ask_named("executor", config))

    def kv_connector(self, config: Config, checksum: str) -> KvConnector:
        return cast(KvConnector, self._ask_named("kv_connector", config, checksum=checksum))

    def _ask_named(self, setting: str, config: Config, **arguments: object) -> object:
        """Ask the plugin that the setting names, and none of its rivals."""
        hook, _ = NAMING_SETTINGS[setting]
        chosen = self.find_named(setting, getattr(config.settings, setting))
        asked = Hooks([p for p in self.plugins if p is chosen or not p.answers(hook)])
        if (answer := getattr(asked._hook, hook)(config=config, **arguments)) is None:
            raise chosen.error or PluginError(
                chosen.name, f"answered {hook} with None. Update it, or unset `{setting}`."
            )
        return answer

    def _optional(self, spec: Callable[_P, _T]) -> Callable[_P, _T]:
        """Return a caller with the spec's signature, for a hook whose first answer counts."""
        hook = getattr(self._hook, spec.__name__)

        def call(*args: Any, **kwargs: Any) -> Any:
            return hook(**dict(zip(hook.spec.argnames, args, strict=False)), **kwargs)

        return call

    def _one(self, spec: Callable[_P, _T | None]) -> Callable[_P, _T]:
        """Like `_optional`, for a hook that the device or `defaults` always answers."""
        return cast("Callable[_P, _T]", self._optional(spec))

    def _all(self, spec: Callable[_P, _T | None]) -> Callable[_P, list[_T]]:
        """Return a caller for a hook that asks every plugin. It gives the innermost first."""
        call: Any = self._optional(spec)
        return lambda *args, **kwargs: call(*args, **kwargs)[::-1]
