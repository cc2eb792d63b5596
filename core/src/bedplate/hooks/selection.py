"""Chooses an engine's plugins, and reports on all that are installed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from loguru import logger

from bedplate.hooks.loader import (
    ALL_HOOK_NAMES,
    Plugin,
    PluginKind,
    adopt_objects,
    find_installed,
    import_plugin,
)
from bedplate.hooks.manager import Hooks
from bedplate.hooks.settings import read_settings
from bedplate.plugin import (
    DeviceError,
    PluginError,
    Probe,
    Settings,
    SettingsError,
    UnsupportedError,
)
from bedplate.plugin.errors import suggest

PluginState = Literal["active", "available", "absent", "disabled", "broken"]

NO_DEVICE_PLUGIN = (
    "No device plugin is installed, so there is nothing to run a model on. Install one: "
    "`pip install ./plugins/cpu` in a clone of Bedplate gives bedplate-cpu, which runs anywhere."
)


@dataclass(frozen=True, kw_only=True)
class PluginStatus:
    """One line of `bedplate plugins`, or of a plan's list of plugins."""

    name: str
    kind: PluginKind
    state: PluginState
    detail: str = ""
    """What a device's probe found, or why the plugin is unusable."""
    distribution: str | None = None
    version: str | None = None
    hooks: tuple[str, ...] = ()
    features: tuple[str, ...] | None = None
    """What a device or runner declares. None for a plugin that no step passes through."""


def status_of(plugin: Plugin, state: PluginState, detail: str = "") -> PluginStatus:
    is_asked = plugin.negotiates and plugin.impls
    return PluginStatus(
        name=plugin.name,
        kind=plugin.kind,
        state="broken" if plugin.error else state,
        detail=plugin.error.problem if plugin.error else detail,
        distribution=plugin.distribution,
        version=plugin.version,
        hooks=tuple(name for name in ALL_HOOK_NAMES if plugin.implements(name)),
        features=tuple(sorted(plugin.manifest.features)) if is_asked else None,
    )


def select_plugins(
    settings: Settings, objects: Sequence[object], addressed: Callable[[str], bool]
) -> list[Plugin]:
    """Return the device, the runners and the add-ons, innermost first.

    `addressed` says whether a plugin was given options, which counts as asking for it.
    """
    installed = find_installed()
    _check_known("plugin", settings.disabled_plugins, [plugin.name for plugin in installed])
    enabled = [plugin for plugin in installed if plugin.name not in settings.disabled_plugins]
    given = adopt_objects(objects, settings.runner)
    for plugin in given:
        if any(other.name == plugin.name for other in enabled):
            raise PluginError(
                plugin.name,
                "is both installed and in `plugins`. Rename the object through `Manifest.name`, "
                "or put the name in `disabled_plugins`.",
            )
    enabled += given

    add_ons = _load_all(_of_kind("add-on", enabled), addressed)
    runners = [_load_named("runner", name, enabled) for name in dict.fromkeys(settings.runner)]
    if not _of_kind("device", installed + given):
        raise DeviceError(NO_DEVICE_PLUGIN)
    if settings.simulate:
        device = _device_to_simulate(settings.device, enabled)
        return [device, *runners, *add_ons, *_load_simulators(device, runners)]
    if not (devices := _of_kind("device", given) or _of_kind("device", enabled)):
        raise SettingsError("Every device plugin is in `disabled_plugins`. Leave one enabled.")
    if settings.device is None:
        candidates = _load_all(devices, addressed)
    else:
        candidates = [_load_named("device", settings.device, enabled)]
    return [_select_device(candidates, add_ons), *runners, *add_ons]


def list_plugins() -> list[PluginStatus]:
    """Return every installed plugin's state, under the present `BEDPLATE_*` variables."""
    found = survey_plugins(read_settings({}))
    if not any(status.kind == "device" for status in found):
        logger.warning(NO_DEVICE_PLUGIN)
    return found


def survey_plugins(settings: Settings) -> list[PluginStatus]:
    """Return every installed plugin's state for an engine with these settings."""
    installed = find_installed()
    enabled = [each.load() for each in installed if each.name not in settings.disabled_plugins]
    add_ons = _of_kind("add-on", enabled)
    probes = _probe_all(_of_kind("device", enabled), add_ons)
    chosen = _best({p: probe for p, probe in probes.items() if settings.device in (None, p.name)})

    def status(plugin: Plugin) -> PluginStatus:
        probe = probes.get(plugin)
        active = plugin is chosen or plugin in add_ons or plugin.name in settings.runner
        if probe and not probe.present:
            return status_of(plugin, "absent", probe.detail)
        return status_of(plugin, "active" if active else "available", probe.detail if probe else "")

    disabled = [status_of(plugin, "disabled") for plugin in installed if plugin not in enabled]
    return [*map(status, enabled), *disabled]


def _of_kind(kind: PluginKind, plugins: Sequence[Plugin]) -> list[Plugin]:
    return [plugin for plugin in plugins if plugin.kind == kind]


def _load_all(plugins: list[Plugin], addressed: Callable[[str], bool]) -> list[Plugin]:
    """Load the plugins, and warn of the broken ones that nobody asked for."""
    for plugin in plugins:
        # A default that fails on one model must fail that load, and not be lost for all later ones.
        if error := plugin.load(required=plugin.is_default or addressed(plugin.name)).error:
            plugin.leave_out(error)
    return plugins


def _load_named(kind: PluginKind, name: str, plugins: Sequence[Plugin]) -> Plugin:
    by_name = {plugin.name: plugin for plugin in _of_kind(kind, plugins)}
    _check_known(kind, [name], list(by_name))
    return by_name[name].load(required=True)


def _check_known(noun: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise SettingsError(
                f"No {noun} named {name!r} is installed and enabled. {suggest(name, known)} "
                "`bedplate plugins` lists them."
            )


def _select_device(candidates: Sequence[Plugin], add_ons: Sequence[Plugin]) -> Plugin:
    probes = _probe_all(candidates, add_ons)
    if best := _best(probes):
        best.required = True
        return best
    reasons = [
        str(plugin.error or f"Device {plugin.name!r} is not available: {probes[plugin].detail}")
        for plugin in candidates
    ]
    raise DeviceError("\n".join(reasons))


def _probe_all(devices: Sequence[Plugin], add_ons: Sequence[Plugin]) -> dict[Plugin, Probe]:
    answers = {device: Hooks([device, *add_ons]).probe() for device in devices if not device.error}
    return {device: probe for device, probe in answers.items() if probe and not device.error}


def _best(probes: dict[Plugin, Probe]) -> Plugin | None:
    present = [plugin for plugin, probe in probes.items() if probe.present]
    return max(present, key=lambda plugin: probes[plugin].priority, default=None)


def _device_to_simulate(name: str | None, plugins: Sequence[Plugin]) -> Plugin:
    """Return the named device without probing it, since its hardware need not be here."""
    if name is not None:
        return _load_named("device", name, plugins)
    names = [each.name for each in _of_kind("device", plugins) if each.load().manifest.simulator]
    offer = f"These have a simulator: {', '.join(names)}." if names else "None has a simulator."
    raise SettingsError(f"`simulate` needs `device`, to say which one. {offer}")


def _load_simulators(device: Plugin, runners: Sequence[Plugin]) -> Iterator[Plugin]:
    """Yield the simulators innermost first, so that the device's is in place before the others."""
    if device.manifest.simulator is None:
        raise UnsupportedError(f"Device {device.name!r} has no simulator. Leave out `simulate`.")
    for owner in [*reversed(runners), device]:
        if path := owner.manifest.simulator:
            extra = f"`{owner.distribution}[simulator]`" if owner.distribution else "it"
            advice = f"Install what {extra} needs, which is usually bedplate-testing."
            simulator = Plugin(
                name="simulator" if owner is device else f"{owner.name}-simulator",
                kind="add-on",
                distribution=owner.distribution,
                version=owner.version,
                import_path=path,
                required=True,
            )
            simulator.adopt(
                import_plugin(path, owner.name, "failed to import its simulator", advice)
            )
            yield simulator
