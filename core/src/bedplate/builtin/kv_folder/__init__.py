"""The `folder` KV connector: engines share cached prompts through a folder that all can reach.

It is an ordinary add-on, which imports the contract and nothing else of the core.
"""

from __future__ import annotations

from bedplate.builtin.kv_folder.options import FolderOptions
from bedplate.plugin import Config, Manifest, SettingsError, hookimpl
from bedplate.plugin.experimental import KvConnector

manifest = Manifest(contract=1, options=FolderOptions)


@hookimpl
def bedplate_adjust_config(config: Config) -> None:
    if config.settings.kv_connector == "folder" and config.options(FolderOptions).path is None:
        raise SettingsError("The KV connector 'folder' needs a folder. Set the option folder.path.")


@hookimpl
def bedplate_kv_connector(config: Config, checksum: str) -> KvConnector:
    from bedplate.builtin.kv_folder.connector import FolderConnector  # It imports torch.

    return FolderConnector(config, checksum)
