"""Loading the add-ons that put stand-in SDKs beneath a device and its runners."""

from __future__ import annotations

from collections.abc import Sequence

from bedplate.plugin import PluginError, UnsupportedError
from bedplate.worker.plugins import Plugin, import_object, summarise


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
