"""The `draft` drafter: a smaller model, in an engine of its own, proposes the tokens."""

from __future__ import annotations

from pathlib import Path

from bedplate.builtin.draft.options import DraftOptions
from bedplate.plugin import Config, Manifest, hookimpl
from bedplate.plugin.experimental import DrafterFactory

manifest = Manifest(contract=1, options=DraftOptions)


@hookimpl
def bedplate_drafter(config: Config, checkpoint: Path) -> DrafterFactory:
    # Other engines need not import these.
    from bedplate.builtin.draft.drafter import ModelDrafters
    from bedplate.builtin.draft.model import DraftModel

    return ModelDrafters(DraftModel(config, checkpoint))
