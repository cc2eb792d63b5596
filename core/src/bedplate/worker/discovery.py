"""Finding plugins: installed distributions by their entry points, and objects passed in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from importlib_metadata import EntryPoint, entry_points

from bedplate.plugin import PluginError, SettingsError
from bedplate.worker.plugins import Plugin, PluginKind, summarise

GROUPS: dict[PluginKind, str] = {
    "device": "bedplate.devices",
    "runner": "bedplate.runners",
    "add-on": "bedplate.plugins",
}


@dataclass(frozen=True, kw_only=True)
class Installed:
    """A plugin that is installed and has not been imported."""

    kind: PluginKind
    entry: EntryPoint
    rivals: tuple[str, ...]
    """Other distributions that claim the same name."""

    @property
    def name(self) -> str:
        return self.entry.name

    def describe(self) -> Plugin:
        """Return what is known of it without importing it."""
        return Plugin(
            name=self.name,
            kind=self.kind,
            distribution=_distribution(self.entry),
            version=self.entry.dist.version if self.entry.dist else None,
            import_path=f"{self.entry.module}:{self.entry.attr or ''}",
        )

    def load(self, *, required: bool = False) -> Plugin:
        """Import it. A plugin that is not required comes back with its error instead of raising."""
        plugin = self.describe()
        plugin.required = required
        try:
            self._check_name(required)
            plugin.adopt(self._import())
            plugin.check_kind()
        except PluginError as error:
            if required:
                raise
            plugin.error = error
        return plugin

    def _check_name(self, required: bool) -> None:
        own = _distribution(self.entry)
        # A newcomer must not knock out `bedplate-NAME` merely by being installed.
        keeps_name = own.lower().replace("_", "-") == f"bedplate-{self.name}" and not required
        if self.rivals and not keeps_name:
            claimants = " and ".join(sorted((own, *self.rivals)))
            raise PluginError(self.name, f"is provided by {claimants}. Uninstall all but one.")

    def _import(self) -> object:
        try:
            return self.entry.load()
        except (Exception, SystemExit) as error:
            raise PluginError(
                self.name,
                f"failed to import {self.entry.value}: {summarise(error)}. "
                f"Reinstall or uninstall {_distribution(self.entry)}.",
            ) from error


def _distribution(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


def find_installed() -> list[Installed]:
    """Return every installed plugin, in an order that does not depend on the file system."""
    everything = entry_points()
    found: list[Installed] = []
    for kind, group in GROUPS.items():
        entries = sorted(everything.select(group=group), key=lambda e: (e.name, _distribution(e)))
        # Options go by name alone, so a name is also taken if an earlier group has it.
        claims = [*(installed.entry for installed in found), *entries]
        for entry in entries:
            claimants = {_distribution(claim) for claim in claims if claim.name == entry.name}
            rivals = tuple(claimants - {_distribution(entry)})
            found.append(Installed(kind=kind, entry=entry, rivals=rivals))
    return found


def adopt_objects(objects: Sequence[object], runner_names: Sequence[str]) -> list[Plugin]:
    """Make plugins of `Engine(plugins=[...])`. One that answers the probe is a device."""
    if isinstance(objects, str) or not isinstance(objects, Sequence):
        raise SettingsError("`plugins` takes a list of plugin objects or modules.")
    plugins: list[Plugin] = []
    for implementation in objects:
        name = _name_of(implementation, taken=[plugin.name for plugin in plugins])
        kind: PluginKind = "runner" if name in runner_names else "add-on"
        plugin = Plugin(name=name, kind=kind, required=True)
        plugin.adopt(implementation)
        if not plugin.impls:
            raise PluginError(name, "has no hooks. Pass an object with `@hookimpl` methods.")
        if plugin.answers("bedplate_probe"):
            plugin.kind = "device"
        plugin.check_kind()
        plugins.append(plugin)
    return plugins


def _name_of(implementation: object, taken: Sequence[str]) -> str:
    if stated := getattr(getattr(implementation, "manifest", None), "name", None):
        if stated in taken:
            raise PluginError(stated, "is in `plugins` twice. Give each its own `Manifest.name`.")
        return str(stated)
    name: str = getattr(implementation, "__name__", type(implementation).__name__)
    return f"{name}-{len(taken) + 1}" if name in taken else name
