"""Finds plugins, imports them, and checks that each fits the contract."""

from __future__ import annotations

import inspect
import pickle
import pkgutil
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Literal, Self

import pluggy
from importlib_metadata import entry_points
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

GROUPS: dict[PluginKind, str] = {
    "device": "bedplate.devices",
    "runner": "bedplate.runners",
    "add-on": "bedplate.plugins",
}
"""The entry-point group of each kind of plugin."""
HOOK_NAMES = tuple(name for name in vars(hookspecs) if name.startswith("bedplate_"))
"""The stable hooks, in the order that they are called."""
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
_HOOKS_OF_STEPS = ("bedplate_ops", "bedplate_wrap_graph")
PLUGIN_FAULTS = (Exception, SystemExit)
"""What to catch around a plugin's code. Vendors' SDKs are known to call `sys.exit`."""


def new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager(hookspecs.PROJECT_NAME)
    manager.add_hookspecs(hookspecs)
    manager.add_hookspecs(experimental_hookspecs)
    return manager


def import_plugin(source: str | bytes, blamed: str, problem: str, advice: str) -> object:
    """Return what an import path (`module` or `module:name`) names, or what a pickle holds.

    A failure is a `PluginError` for `blamed`, which reads "problem: cause. advice".
    """
    try:
        if isinstance(source, bytes):
            return pickle.loads(source)
        # Without a colon, a failed import would lose its cause.
        return pkgutil.resolve_name(source if ":" in source else f"{source}:")
    except PLUGIN_FAULTS as error:
        raise PluginError(blamed, f"{problem}: {summarise(error)}. {advice}") from error


@dataclass(kw_only=True, eq=False)
class Plugin:
    """A plugin: where it comes from and, once it is loaded, its manifest and hooks."""

    name: str
    kind: PluginKind
    distribution: str | None = None
    version: str | None = None
    import_path: str | None = None
    """None for an object in `Engine(plugins=[...])`."""
    rivals: frozenset[str] = frozenset()
    """The other installed distributions that claim the same name."""
    implementation: object = None
    manifest: Manifest = field(default=Manifest(contract=CONTRACT_VERSION))
    impls: list[tuple[str, pluggy.HookImpl]] = field(default_factory=list)
    """Its hook implementations, each with the hook's name."""
    required: bool = False
    """Whether the user asked for it, so that its failure stops the engine. Others are left out."""
    error: PluginError | None = None
    """Why none of its hooks is called."""

    @property
    def is_default(self) -> bool:
        """Whether it supplies what the core has by default, such as the models or the chat."""
        return self.distribution == "bedplate-core" and self.name.startswith("builtin-")

    @property
    def negotiates(self) -> bool:
        """Whether steps pass through it, so that a feature is used only if it declares that."""
        return self.kind != "add-on" or any(map(self.implements, _HOOKS_OF_STEPS))

    def answers(self, hook_name: str) -> bool:
        """Whether it answers the hook itself, as opposed to wrapping it."""
        return any(name == hook_name and not impl.wrapper for name, impl in self.impls)

    def implements(self, hook_name: str) -> bool:
        """Whether it answers or wraps the hook."""
        return any(name == hook_name for name, _ in self.impls)

    def load(self, *, required: bool = False) -> Self:
        """Import the plugin, unless it is an object. If not required, it keeps any error."""
        if self.import_path is None:
            return self
        self.required = required
        try:
            self._check_name()
            problem = f"failed to import {self.import_path}"
            advice = f"Reinstall or uninstall {self.distribution}."
            self.adopt(import_plugin(self.import_path, self.name, problem, advice))
        except PluginError as error:
            if required:
                raise
            self.error = error
        return self

    def adopt(self, implementation: object) -> None:
        """Take the manifest and hooks of a module or object, or raise `PluginError`."""
        if inspect.isclass(implementation):
            raise self._unfit(f"is a class. Give an instance: `{implementation.__name__}()`.")
        self.implementation = implementation
        try:
            self._read_manifest()
            self._read_hooks()
        except PluginError:
            raise
        except Exception as error:
            # Looking at attributes runs the plugin's code, if it loads them lazily.
            raise self._unfit(f"cannot be inspected: {summarise(error)}.") from error
        if self.import_path is None and self.answers("bedplate_probe"):
            self.kind = "device"  # An object has no entry-point group to say so.
        self._check_kind()

    def leave_out(self, error: PluginError) -> None:
        """Warn, and call none of the plugin's hooks from now on."""
        self.error = error
        logger.warning("{} Going on without it.", error)

    def _unfit(self, problem: str) -> PluginError:
        return PluginError(self.name, problem)

    def _check_name(self) -> None:
        own = str(self.distribution)
        # A newcomer must not knock out `bedplate-NAME` merely by being installed.
        keeps_name = own.lower().replace("_", "-") == f"bedplate-{self.name}" and not self.required
        if self.rivals and not keeps_name:
            claimants = " and ".join(sorted((own, *self.rivals)))
            raise self._unfit(f"is provided by {claimants}. Uninstall all but one.")

    def _read_manifest(self) -> None:
        manifest = getattr(self.implementation, "manifest", None)
        if manifest is None and self.distribution is None:
            return  # Only what is installed can fall behind the contract.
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
        features = manifest.features
        if not isinstance(features, Set) or not all(isinstance(x, str) for x in features):
            raise self._unfit("has features that are not a set of names, such as {'sampling'}.")
        self.manifest = manifest

    def _read_hooks(self) -> None:
        implementation, manager = self.implementation, new_manager()
        try:
            manager.register(implementation, self.name)
        except pluggy.PluginValidationError as error:
            lines = str(error).splitlines()
            hook, reason = lines[0].rpartition(" ")[2], lines[-1]
            raise self._unfit(f"implements {hook} wrongly: {reason}.") from error
        self.impls = [
            (caller.name, impl)
            for caller in manager.get_hookcallers(implementation) or ()
            for impl in caller.get_hookimpls()
            # An optional hook belongs to a later contract than ours.
            if caller.has_spec() or not impl.optionalhook
        ]
        for name, impl in self.impls:
            if name not in ALL_HOOK_NAMES:
                raise self._unfit(f"has an unknown hook {name!r}. {suggest(name, ALL_HOOK_NAMES)}")
            if impl.hookwrapper:
                raise self._unfit(f"wraps {name} in pluggy's old style. Use `wrapper=True`.")
        for name in ALL_HOOK_NAMES:
            is_defined = hasattr(implementation, name)
            if is_defined and manager.parse_hookimpl_opts(implementation, name) is None:
                raise self._unfit(
                    f"defines {name}, which would never be called. "
                    "Make it a plain function or method, decorated with `@hookimpl`."
                )

    def _check_kind(self) -> None:
        if self.kind == "device":
            if missing := [name for name in REQUIRED_OF_DEVICES if not self.answers(name)]:
                raise self._unfit(f"is a device, so it must implement {' and '.join(missing)}.")
        # It would be asked before the device, and so take the device's place unnoticed.
        elif taken := [name for name in _ANSWERED_BY_DEVICES if self.answers(name)]:
            raise self._unfit(
                f"answers {taken[0]}, which only a device may do. Wrap the hook with "
                "`@hookimpl(wrapper=True)`, or make the plugin a device."
            )


def find_installed() -> list[Plugin]:
    """Return the installed plugins, not yet imported, sorted by kind and name."""
    everything = entry_points()
    found: list[Plugin] = []
    for kind, group in GROUPS.items():
        plugins = [
            Plugin(
                name=entry.name,
                kind=kind,
                distribution=entry.dist.name if entry.dist else entry.module,
                version=entry.dist.version if entry.dist else None,
                import_path=f"{entry.module}:{entry.attr}" if entry.attr else entry.module,
            )
            for entry in everything.select(group=group)
        ]
        found += sorted(plugins, key=lambda plugin: (plugin.name, plugin.distribution))
        for plugin in plugins:
            # Options go by name alone, so a name is also taken if an earlier group has it.
            claimants = frozenset(str(x.distribution) for x in found if x.name == plugin.name)
            plugin.rivals = claimants - {plugin.distribution}
    return found


def adopt_objects(objects: Sequence[object], runner_names: Sequence[str]) -> list[Plugin]:
    """Return the plugins for the objects in `Engine(plugins=[...])`."""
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
        plugins.append(plugin)
    return plugins


def _name_of(implementation: object, taken: Sequence[str]) -> str:
    if stated := getattr(getattr(implementation, "manifest", None), "name", None):
        if stated in taken:
            raise PluginError(stated, "is in `plugins` twice. Give each its own `Manifest.name`.")
        return str(stated)
    name: str = getattr(implementation, "__name__", type(implementation).__name__)
    return f"{name}-{len(taken) + 1}" if name in taken else name
