"""What a plugin says about itself."""

from __future__ import annotations

from dataclasses import dataclass

from bedplate.plugin.settings import Options

CONTRACT_VERSION = 1
"""The newest contract that this core speaks. It also runs plugins written for any earlier one."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """Put one in the plugin's `manifest` attribute. A packaged plugin must have it."""

    contract: int
    """The contract version that the plugin was written for. Write the number, not our constant."""
    name: str | None = None
    """Names an object in `Engine(plugins=[...])`. A packaged plugin has its entry point's name."""
    options: type[Options] | None = None
    """Its options. Users set them as `-o name.field=value`."""
    cache_layouts: tuple[str, ...] | None = None
    """The `Cache.layout` tags that its runner can use. None means any."""
    own_process: bool = False
    """Its state is process-wide, so by default its worker runs in a process of its own."""
    replicas_in_step: bool = False
    """Its runner needs every replica in every step: see `Step.group`. They then fail as one."""
    enforces_tools: bool = False
    """Its logits processors hold a reply's calls to what `SequenceStart.reply` asks."""
    simulator: str | None = None
    """For `simulate`: the import path of an add-on that puts a stand-in SDK beneath this plugin."""
