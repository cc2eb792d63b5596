"""The typed facade: the only place that calls a hook."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import cast

from bedplate.hooks import defaults
from bedplate.hooks.guard import Guard
from bedplate.hooks.loader import Plugin, new_manager
from bedplate.plugin import (
    Adjustment,
    Cache,
    CacheCost,
    Config,
    Device,
    LogitsProcessor,
    MemoryBudget,
    MemoryLimit,
    Model,
    Ops,
    Placement,
    PluginError,
    Probe,
    Progress,
    ReplyFormat,
    Runner,
    RunStep,
    SamplingParams,
    SavedTensor,
    SequenceStart,
    SettingsError,
    WarmUp,
    WeightSpec,
)
from bedplate.plugin.errors import suggest
from bedplate.plugin.experimental import Drafter, Executor, KvConnector

NAMING_SETTINGS = {
    "speculative": ("bedplate_drafter", "drafter"),
    "executor": ("bedplate_executor", "executor"),
    "kv_connector": ("bedplate_kv_connector", "KV connector"),
}
"""Each names a plugin, which answers this hook and is called by this noun."""
CORE_EXECUTORS = ("in-process", "mp")


class Hooks:
    """Calls `plugins`, whose first is the device; a later one is further out.

    Guards have checked every answer, which is what makes the casts here true. Lists come back
    innermost first, the reverse of pluggy's order, so that a later entry overrides an earlier.
    """

    def __init__(self, plugins: Sequence[Plugin], *, wrappers: bool = True) -> None:
        self.plugins = plugins
        manager = new_manager()
        for plugin in plugins:
            for name, impl in () if plugin.error else plugin.impls:
                if wrappers or not impl.wrapper:
                    guard = Guard(plugin, getattr(manager.hook, name), impl)
                    manager.register(SimpleNamespace(guarded=guard.as_hookimpl()))
        # Of those marked `trylast`, pluggy asks the newest last.
        manager.register(defaults)
        self._hook = manager.hook

    def implementers(self, hook_name: str) -> list[str]:
        """Return the names of the working plugins that answer or wrap a hook."""
        return [p.name for p in self.plugins if p.implements(hook_name) and not p.error]

    def probe(self) -> Probe | None:
        """Return None if the device's plugin failed; its `error` says how."""
        return cast("Probe | None", self._hook.bedplate_probe())

    def models(self) -> dict[str, type[Model]]:
        answers = reversed(self._hook.bedplate_models())
        return {name: model for answer in answers for name, model in answer.items()}

    def reply_formats(self) -> list[ReplyFormat]:
        """Return them in the order in which to try them."""
        return [each for answer in self._hook.bedplate_reply_formats() for each in answer]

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

    def init_device(self, config: Config, placement: Placement) -> Device:
        return cast(Device, self._hook.bedplate_init_device(config=config, placement=placement))

    def ops(
        self, config: Config, device: Device, fallback: Ops, weights: Sequence[WeightSpec]
    ) -> Ops:
        answer = self._hook.bedplate_ops(
            config=config, device=device, fallback=fallback, weights=weights
        )
        return cast(Ops, answer)

    def wrap_graph(self, config: Config, device: Device, runner: Runner) -> Runner:
        answer = self._hook.bedplate_wrap_graph(config=config, device=device, runner=runner)
        return cast(Runner, answer)

    def cache_cost(self, config: Config, device: Device) -> CacheCost:
        return cast(CacheCost, self._hook.bedplate_cache_cost(config=config, device=device))

    def determine_memory(
        self, config: Config, device: Device, runner: Runner, weights_bytes: int, run_step: RunStep
    ) -> MemoryBudget:
        answer = self._hook.bedplate_determine_memory(
            config=config,
            device=device,
            runner=runner,
            weights_bytes=weights_bytes,
            run_step=run_step,
        )
        return cast(MemoryBudget, answer)

    def limit_memory(
        self, config: Config, device: Device, budget: MemoryBudget, cost: CacheCost
    ) -> list[MemoryLimit]:
        answers = self._hook.bedplate_limit_memory(
            config=config, device=device, budget=budget, cost=cost
        )
        return list(reversed(answers))

    def allocate_cache(self, config: Config, device: Device, num_blocks: int) -> Cache:
        answer = self._hook.bedplate_allocate_cache(
            config=config, device=device, num_blocks=num_blocks
        )
        return cast(Cache, answer)

    def allocate_temporary_cache(self, config: Config, device: Device) -> Cache:
        """Bypass wrappers, so that they see one allocation, in its place in the order."""
        return Hooks(self.plugins, wrappers=False).allocate_cache(config, device, num_blocks=0)

    def warm_up(
        self,
        config: Config,
        device: Device,
        runner: Runner,
        cache: Cache,
        run_step: RunStep,
        progress: Progress,
    ) -> list[WarmUp]:
        answers = self._hook.bedplate_warm_up(
            config=config,
            device=device,
            runner=runner,
            cache=cache,
            run_step=run_step,
            progress=progress,
        )
        return list(reversed(answers))

    def logits_processors(
        self, params: SamplingParams, sequence: SequenceStart
    ) -> list[LogitsProcessor]:
        answers = self._hook.bedplate_logits_processor(params=params, sequence=sequence)
        return list(reversed(answers))

    def shard_metadata(
        self, config: Config, tensors: Sequence[SavedTensor]
    ) -> list[Mapping[str, bytes]]:
        return list(reversed(self._hook.bedplate_shard_metadata(config=config, tensors=tensors)))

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

    def drafter(self, config: Config) -> Callable[[], Drafter]:
        return cast("Callable[[], Drafter]", self._ask_named("speculative", config))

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
