"""The `quantized` plugin."""

from bedplate.plugin import Manifest

manifest = Manifest(contract=1)
