"""One plugin: loading it, and checking that it fits the contract."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import pluggy
from importlib_metadata import EntryPoint, entry_points
from loguru import logger

from bedplate.plugin import (
    CONTRACT_VERSION,
    Manifest,
    Options,
    PluginError,
    SettingsError,
    hookspecs,
)
from bedplate.plugin.errors import suggest, summarise
from bedplate.plugin.experimental import hookspecs as experimental_hookspecs

PluginKind = Literal["device", "runner", "add-on"]

HOOK_NAMES = tuple(name for name in vars(hookspecs) if name.startswith("bedplate_"))
"""In the order in which they are called."""
ALL_HOOK_NAMES = (
    *HOOK_NAMES,
    *(name for name in vars(experimental_hookspecs) if name.startswith("bedplate_")),
)
REQUIRED_OF_DEVICES = ("bedplate_probe", "bedplate_init_device", "bedplate_determine_memory")
_ANSWERED_BY_DEVICES = (
    *REQUIRED_OF_DEVICES,
    "bedplate_ops",
    "bedplate_cache_cost",
    "bedplate_allocate_cache",
)


def import_object(path: str) -> object:
    """Return `module` or `module:name`. Only with a colon does a failed import keep its cause."""
    return pkgutil.resolve_name(path if ":" in path else f"{path}:")


def new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager(hookspecs.PROJECT_NAME)
    manager.add_hookspecs(hookspecs)
    manager.add_hookspecs(experimental_hookspecs)
    return manager


@dataclass(kw_only=True, eq=False)
class Plugin:
    name: str
    kind: PluginKind
    distribution: str | None = None
    version: str | None = None
    import_path: str | None = None
    """None for an object that was passed in."""
    implementation: object = None
    manifest: Manifest = field(default=Manifest(contract=CONTRACT_VERSION))
    impls: list[tuple[str, pluggy.HookImpl]] = field(default_factory=list)
    """Each with its hook's name."""
    required: bool = False
    """Its failure is the engine's. Any other plugin that fails is reported and left out."""
    error: PluginError | None = None

    def answers(self, hook_name: str) -> bool:
        """Whether it answers the hook itself, as opposed to wrapping it."""
        return any(name == hook_name and not impl.wrapper for name, impl in self.impls)

    def implements(self, hook_name: str) -> bool:
        return any(name == hook_name for name, _ in self.impls)

    def adopt(self, implementation: object) -> None:
        """Take the manifest and hooks of a module or object, or raise `PluginError`."""
        if inspect.isclass(implementation):
            raise self._unfit(f"is a class. Give an instance: `{implementation.__name__}()`.")
        self.implementation = implementation
        try:
            self.manifest = self._read_manifest(implementation)
            self._read_hooks(implementation)
        except PluginError:
            raise
        except Exception as error:
            # Looking at attributes runs the plugin's code, if it loads them lazily.
            raise self._unfit(f"cannot be inspected: {summarise(error)}.") from error

    def check_kind(self) -> None:
        """Raise `PluginError` unless its hooks suit its kind."""
        if self.kind == "device":
            if missing := [name for name in REQUIRED_OF_DEVICES if not self.answers(name)]:
                raise self._unfit(f"is a device, so it must implement {' and '.join(missing)}.")
        # It would be asked before the device, and so take its place unnoticed.
        elif taken := [name for name in _ANSWERED_BY_DEVICES if self.answers(name)]:
            raise self._unfit(
                f"answers {taken[0]}, which only a device may do. Wrap the hook with "
                "`@hookimpl(wrapper=True)`, or make the plugin a device."
            )

    def leave_out(self, error: PluginError) -> None:
        """Call none of its hooks from now on."""
        self.error = error
        logger.warning("{} Going on without it.", error)

    def _read_hooks(self, implementation: object) -> None:
        manager = new_manager()
        try:
            manager.register(implementation, self.name)
        except pluggy.PluginValidationError as error:
            reason = str(error).splitlines()[-1]
            hook = str(error).splitlines()[0].rpartition(" ")[2]
            raise self._unfit(f"implements {hook} wrongly: {reason}.") from error
        self.impls = [
            (caller.name, impl)
            for caller in manager.get_hookcallers(implementation) or ()
            for impl in caller.get_hookimpls()
            # An optional hook belongs to a later contract than ours.
            if caller.has_spec() or not impl.optionalhook
        ]
        self._check_hooks(implementation, manager)

    def _unfit(self, problem: str) -> PluginError:
        return PluginError(self.name, problem)

    def _read_manifest(self, implementation: object) -> Manifest:
        manifest = getattr(implementation, "manifest", None)
        if manifest is None and self.distribution is None:
            return self.manifest
        if not isinstance(manifest, Manifest):
            raise self._unfit(
                "does not state its contract version. "
                f"Give it `manifest = Manifest(contract={CONTRACT_VERSION})`."
            )
        if manifest.contract not in range(1, CONTRACT_VERSION + 1):
            raise self._unfit(
                f"was written for contract version {manifest.contract!r}, but this Bedplate "
                f"speaks version {CONTRACT_VERSION}. Upgrade bedplate-core, or install a version "
                "of the plugin that matches."
            )
        options = manifest.options
        if options is not None and not (inspect.isclass(options) and issubclass(options, Options)):
            raise self._unfit("names options that are not a subclass of bedplate.plugin.Options.")
        return manifest

    def _check_hooks(self, implementation: object, manager: pluggy.PluginManager) -> None:
        for name, impl in self.impls:
            if name not in ALL_HOOK_NAMES:
                raise self._unfit(f"has an unknown hook {name!r}. {suggest(name, ALL_HOOK_NAMES)}")
            if impl.hookwrapper:
                raise self._unfit(f"wraps {name} in pluggy's old style. Use `wrapper=True`.")
        for name in ALL_HOOK_NAMES:
            if hasattr(implementation, name) and (
                manager.parse_hookimpl_opts(implementation, name) is None
            ):
                raise self._unfit(
                    f"defines {name}, which would never be called. "
                    "Make it a plain function or method, decorated with `@hookimpl`."
                )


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
