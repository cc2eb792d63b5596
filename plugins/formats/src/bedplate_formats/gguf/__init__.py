"""The `gguf` plugin."""

from bedplate.plugin import Manifest

manifest = Manifest(contract=1)
