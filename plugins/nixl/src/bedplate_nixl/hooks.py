"""The plugin's entry point. NIXL and torch are imported only when a connector starts."""

from __future__ import annotations

from importlib.util import find_spec

from bedplate.plugin import Config, Manifest, SettingsError, hookimpl
from bedplate.plugin.experimental import KvConnector
from bedplate_nixl.options import MAX_PORT, NixlOptions

manifest = Manifest(contract=1, options=NixlOptions)


@hookimpl
def bedplate_adjust_config(config: Config) -> None:
    options, settings = config.options(NixlOptions), config.settings
    if settings.kv_connector != "nixl":
        return
    if options.port is None and not options.peers:
        raise SettingsError(
            "The KV connector 'nixl' has nothing to do. Set the option nixl.port on the engine "
            "that prefills, and nixl.peers on the one that decodes."
        )
    port, num_ranks = options.port, settings.world_size
    if port is not None and num_ranks > 1 and not 0 < port <= MAX_PORT + 1 - num_ranks:
        raise SettingsError(
            f"{num_ranks} ranks listen on as many ports in a row, which cannot begin at "
            f"{port}. Set nixl.port to the first of a free range."
        )


@hookimpl
def bedplate_kv_connector(config: Config, checksum: str) -> KvConnector:
    if find_spec("nixl") is None:
        raise SettingsError(
            "The KV connector 'nixl' needs the NIXL library. Run `pip install nixl`, on Linux."
        )
    from bedplate_nixl.connector import NixlConnector

    return NixlConnector(config, checksum)
