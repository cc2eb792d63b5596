"""The `quantized` plugin: reads safetensors in FP8, compressed-tensors, AWQ, GPTQ and MXFP4."""

from __future__ import annotations

from collections.abc import Generator

from bedplate.plugin import Manifest, hookimpl
from bedplate.plugin.experimental import Checkpoint
from bedplate_formats.quantized.checkpoint import QuantizedCheckpoint
from bedplate_formats.quantized.config import read_scheme

manifest = Manifest(contract=1)


@hookimpl(wrapper=True)
def bedplate_checkpoint() -> Generator[None, Checkpoint, Checkpoint]:
    inner = yield
    scheme = read_scheme(inner.config())
    return inner if scheme is None else QuantizedCheckpoint(inner, scheme)
