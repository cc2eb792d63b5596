"""Choosing an engine's plugins, and reporting on all that are installed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from loguru import logger

from bedplate.hooks.loader import (
    ALL_HOOK_NAMES,
    Installed,
    Plugin,
    PluginKind,
    adopt_objects,
    find_installed,
    import_object,
)
from bedplate.hooks.manager import Hooks
from bedplate.plugin import (
    DeviceError,
    PluginError,
    Probe,
    Settings,
    SettingsError,
    UnsupportedError,
)
from bedplate.plugin.errors import suggest, summarise

PluginState = Literal["active", "available", "absent", "disabled", "broken"]

NO_DEVICE_PLUGIN = (
    "No device plugin is installed, so there is nothing to run a model on. Install one: "
    "`pip install ./plugins/cpu` in a clone of Bedplate gives bedplate-cpu, which runs anywhere."
)


@dataclass(frozen=True, kw_only=True)
class PluginStatus:
    name: str
    kind: PluginKind
    state: PluginState
    detail: str = ""
    """What a device's probe found, or why the plugin is unusable."""
    distribution: str | None = None
    version: str | None = None
    hooks: tuple[str, ...] = ()


def status_of(plugin: Plugin, state: PluginState, detail: str = "") -> PluginStatus:
    return PluginStatus(
        name=plugin.name,
        kind=plugin.kind,
        state="broken" if plugin.error else state,
        detail=plugin.error.problem if plugin.error else detail,
        distribution=plugin.distribution,
        version=plugin.version,
        hooks=tuple(name for name in ALL_HOOK_NAMES if plugin.implements(name)),
    )


def select_plugins(
    settings: Settings, objects: Sequence[object], addressed: Callable[[str], bool]
) -> list[Plugin]:
    """Return the device, the runners and the add-ons, innermost first.

    `addressed` says whether a plugin was given options, which counts as asking for it.
    """
    everything = find_installed()
    _check_known("plugin", settings.disabled_plugins, [entry.name for entry in everything])
    installed = [entry for entry in everything if entry.name not in settings.disabled_plugins]
    given = adopt_objects(objects, settings.runner)
    for plugin in given:
        if any(entry.name == plugin.name for entry in installed):
            raise PluginError(
                plugin.name,
                "is both installed and in `plugins`. Rename the object through `Manifest.name`, "
                "or put the name in `disabled_plugins`.",
            )

    add_ons = [e.load(required=addressed(e.name)) for e in installed if e.kind == "add-on"]
    _warn_of_broken(add_ons)
    add_ons += [plugin for plugin in given if plugin.kind == "add-on"]
    runners = [_named("runner", name, installed, given) for name in dict.fromkeys(settings.runner)]
    if "device" not in {entry.kind for entry in everything} | {plugin.kind for plugin in given}:
        raise DeviceError(NO_DEVICE_PLUGIN)
    if settings.simulate:
        device = _device_to_simulate(settings.device, installed, given)
        return [device, *runners, *add_ons, *load_simulators(device, runners)]
    device = _select_device(settings.device, installed, given, add_ons, addressed)
    return [device, *runners, *add_ons]


def survey_plugins(settings: Settings) -> list[PluginStatus]:
    """Return every installed plugin's state for an engine with these settings."""
    plugins, disabled = [], []
    for entry in find_installed():
        if entry.name in settings.disabled_plugins:
            disabled.append(status_of(entry.describe(), "disabled"))
        else:
            plugins.append(entry.load())
    add_ons = [plugin for plugin in plugins if plugin.kind == "add-on"]
    probes = _probe_all([plugin for plugin in plugins if plugin.kind == "device"], add_ons)
    chosen = _best({p: probe for p, probe in probes.items() if settings.device in (None, p.name)})

    def status(plugin: Plugin) -> PluginStatus:
        probe = probes.get(plugin)
        active = plugin is chosen or plugin in add_ons or plugin.name in settings.runner
        if probe and not probe.present:
            return status_of(plugin, "absent", probe.detail)
        return status_of(plugin, "active" if active else "available", probe.detail if probe else "")

    return [*map(status, plugins), *disabled]


def _select_device(
    name: str | None,
    installed: Sequence[Installed],
    given: Sequence[Plugin],
    add_ons: Sequence[Plugin],
    addressed: Callable[[str], bool],
) -> Plugin:
    given_devices = [plugin for plugin in given if plugin.kind == "device"]
    installed_devices = [entry for entry in installed if entry.kind == "device"]
    if not given_devices and not installed_devices:
        raise SettingsError("Every device plugin is in `disabled_plugins`. Leave one enabled.")
    if name is not None:
        candidates = [_named("device", name, installed, given)]
    else:
        candidates = given_devices or [
            entry.load(required=addressed(entry.name)) for entry in installed_devices
        ]
        _warn_of_broken(candidates)

    probes = _probe_all(candidates, add_ons)
    if best := _best(probes):
        best.required = True
        return best
    reasons = [
        str(plugin.error or f"Device {plugin.name!r} is not available: {probes[plugin].detail}")
        for plugin in candidates
    ]
    raise DeviceError("\n".join(reasons))


def _device_to_simulate(
    name: str | None, installed: Sequence[Installed], given: Sequence[Plugin]
) -> Plugin:
    """It is not probed, since its hardware need not be here."""
    if name is not None:
        return _named("device", name, installed, given)
    devices = [entry.load() for entry in installed if entry.kind == "device"]
    names = [plugin.name for plugin in (*given, *devices) if plugin.manifest.simulator]
    offer = f"These have a simulator: {', '.join(names)}." if names else "None has a simulator."
    raise SettingsError(f"`simulate` needs `device`, to say which one. {offer}")


def _probe_all(devices: Sequence[Plugin], add_ons: Sequence[Plugin]) -> dict[Plugin, Probe]:
    answers = {device: Hooks([device, *add_ons]).probe() for device in devices if not device.error}
    return {device: probe for device, probe in answers.items() if probe and not device.error}


def _best(probes: dict[Plugin, Probe]) -> Plugin | None:
    present = [plugin for plugin, probe in probes.items() if probe.present]
    return max(present, key=lambda plugin: probes[plugin].priority, default=None)


def _named(
    kind: PluginKind, name: str, installed: Sequence[Installed], given: Sequence[Plugin]
) -> Plugin:
    objects = {plugin.name: plugin for plugin in given if plugin.kind == kind}
    entries = {entry.name: entry for entry in installed if entry.kind == kind}
    _check_known(kind, [name], [*objects, *entries])
    return objects.get(name) or entries[name].load(required=True)


def _check_known(noun: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise SettingsError(
                f"No {noun} named {name!r} is installed and enabled. {suggest(name, known)} "
                "`bedplate plugins` lists them."
            )


def _warn_of_broken(plugins: Sequence[Plugin]) -> None:
    for plugin in plugins:
        if plugin.error:
            logger.warning("{} Going on without it.", plugin.error)


def load_simulators(device: Plugin, runners: Sequence[Plugin]) -> list[Plugin]:
    """Return them innermost first, so the device's is in place before any other."""
    if device.manifest.simulator is None:
        raise UnsupportedError(f"Device {device.name!r} has no simulator. Leave out `simulate`.")
    named = {f"{runner.name}-simulator": runner for runner in reversed(runners)}
    named["simulator"] = device
    return [
        _load(name, path, owner)
        for name, owner in named.items()
        if (path := owner.manifest.simulator)
    ]


def _load(name: str, import_path: str, owner: Plugin) -> Plugin:
    try:
        implementation = import_object(import_path)
    except Exception as error:
        extra = f"`{owner.distribution}[simulator]`" if owner.distribution else "it"
        raise PluginError(
            owner.name,
            f"failed to import its simulator: {summarise(error)}. "
            f"Install what {extra} needs, which is usually bedplate-testing.",
        ) from error
    plugin = Plugin(
        name=name,
        kind="add-on",
        distribution=owner.distribution,
        version=owner.version,
        import_path=import_path,
        required=True,
    )
    plugin.adopt(implementation)
    plugin.check_kind()
    return plugin
