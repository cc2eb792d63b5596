"""The `builtin-tokenizer` plugin: builds a tokenizer from the files that transformers saves."""

from __future__ import annotations

from pathlib import Path

from bedplate.plugin import Manifest, hookimpl
from bedplate.plugin.experimental import LoadedTokenizer

manifest = Manifest(contract=1)


@hookimpl(trylast=True)
def bedplate_tokenizer(folder: Path) -> LoadedTokenizer | None:
    from bedplate.builtin.tokenizer.loading import load_tokenizer  # Workers never need it.

    return load_tokenizer(folder)
