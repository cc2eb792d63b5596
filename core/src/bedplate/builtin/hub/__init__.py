"""The `builtin-hub` plugin: downloads what a name on the Hugging Face hub stands for."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from bedplate.plugin import Manifest, Progress, hookimpl
from bedplate.plugin.experimental import Checkpoint, Remote, Repository

manifest = Manifest(contract=1)

_NAME = re.compile(r"(?P<name>(\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(:(?P<choice>[^:]*))?", re.ASCII)


@hookimpl(trylast=True)
def bedplate_remote(name: str) -> OnHub | None:
    found = _NAME.fullmatch(name)
    return OnHub(found["name"], found["choice"] or None) if found else None


@dataclass(frozen=True)
class OnHub(Remote):
    """A repository on the hub, and the user's choice among its files."""

    name: str
    choice: str | None

    def download(
        self,
        revision: str | None,
        read: Callable[[Repository], Checkpoint],
        vet: Callable[[Checkpoint], object],
        progress: Progress,
    ) -> Checkpoint:
        # Importing the hub's client would slow a start from a folder.
        from bedplate.builtin.hub.client import Request, find_snapshot

        request = Request(self.name, revision or "main", self.choice, progress, read)
        return find_snapshot(request, vet)
