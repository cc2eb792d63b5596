"""Which commands there are, known without importing any of them."""

from __future__ import annotations

import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from importlib_metadata import EntryPoint, entry_points
from loguru import logger

from bedplate.cli.binding import bind
from bedplate.plugin import PluginError

_GROUP = "bedplate.commands"


@dataclass(frozen=True)
class BuiltIn:
    target: str
    summary: str

    def load(self) -> Callable[..., None]:
        return bind(pkgutil.resolve_name(self.target))


@dataclass(frozen=True)
class AddOn:
    entries: list[EntryPoint]
    """All that claim the name."""

    @property
    def summary(self) -> str:
        return f"Added by {self._providers}."

    def load(self) -> Callable[..., None]:
        entry, *rivals = self.entries
        if rivals:
            raise PluginError(
                entry.name, f"is a command of {self._providers}. Uninstall all but one."
            )
        try:
            function = entry.load()
            if not inspect.isfunction(function):
                raise TypeError(f"it is a {type(function).__name__}, not a function")
            return bind(function)
        except (Exception, SystemExit) as error:
            raise PluginError(
                entry.name,
                f"failed to load its command {entry.value}: {type(error).__name__}: {error}. "
                f"Reinstall or uninstall {self._providers}.",
            ) from error

    @property
    def _providers(self) -> str:
        return " and ".join(sorted(map(_distribution, self.entries)))


Command = BuiltIn | AddOn

BUILT_IN = {
    "run": BuiltIn("bedplate.cli.run:run", "Answer one prompt."),
    "chat": BuiltIn("bedplate.cli.chat:chat", "Talk with a model."),
    "embed": BuiltIn("bedplate.cli.embed:embed", "Turn texts into vectors."),
    "plan": BuiltIn("bedplate.cli.plan:plan", "Show how a model is set up, and its memory."),
    "bench": BuiltIn("bedplate.cli.bench:bench", "Measure a model's speed on this machine."),
    "save": BuiltIn("bedplate.cli.save:save", "Save a model as a sharded checkpoint."),
    "plugins": BuiltIn("bedplate.cli.plugins:plugins", "List the installed plugins."),
}


def find_add_ons() -> dict[str, AddOn]:
    claims = defaultdict(list)
    for entry in entry_points(group=_GROUP):
        if entry.name in BUILT_IN:
            logger.warning(
                "The command {!r} of {} is ignored, since a built-in one has that name.",
                entry.name,
                _distribution(entry),
            )
        else:
            claims[entry.name].append(entry)
    return {name: AddOn(claims[name]) for name in sorted(claims)}


def _distribution(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module
