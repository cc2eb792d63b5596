"""A quantised checkpoint, presented to the core with the names and shapes of a plain one."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bedplate.plugin import QuantizedWeight
from bedplate.plugin.experimental import Checkpoint, StoredTensor
from bedplate_formats.quantized.config import without_scheme
from bedplate_formats.quantized.parts import FLOATS, Listing, Parts
from bedplate_formats.quantized.scheme import Scheme

# These say how to round activations and the cache. Only FP8's `input_scale` is passed on.
_NOT_OF_WEIGHTS = re.compile(
    r"[._](input|output|activation)_(scale|zero_point|global_scale|scale_ub)$"
    r"|\.(q|k|v|kv|prob)_(scale|zero_point)$"
)


class QuantizedCheckpoint(Checkpoint):
    """Merges the parts of each quantised weight into one tensor.

    The parts are checked when they are read, so those that the model skips cannot stop a load.
    A part that belongs to no weight is listed as it is, and the core refuses it by name.
    """

    def __init__(self, inner: Checkpoint, scheme: Scheme) -> None:
        self.path, self.folder = inner.path, inner.folder
        self._inner, self._scheme = inner, scheme
        self.scheme = scheme.kernels

    def config(self) -> Mapping[str, Any]:
        return without_scheme(self._inner.config())

    def files(self) -> Sequence[Path]:
        return self._inner.files()

    def describe(self) -> Mapping[str, str]:
        return {**self._inner.describe(), "checkpoint": self._scheme.label}

    def tensors(self) -> Sequence[StoredTensor]:
        config, stored = self.config(), self._inner.tensors()
        listing = Listing(stored)
        stored = [tensor for tensor in stored if not _NOT_OF_WEIGHTS.search(tensor.name)]
        merged, spent = [], set[str]()
        for tensor in stored:
            if parts := self._scheme.claim(tensor, listing):
                merged.append(self._merge(parts, config))
                spent.update(parts.stem + suffix for suffix in parts.suffixes)
                if self._scheme.packs_by_input and _has_idle_bias(parts, config):
                    spent.add(parts.stem + "bias")
        return merged + [tensor for tensor in stored if tensor.name not in spent]

    def _merge(self, parts: Parts, config: Mapping[str, Any]) -> StoredTensor:
        scheme, shape = self._scheme, self._scheme.shape(parts)
        is_conv1d = config.get("model_type") == "gpt2" and parts.name != "lm_head.weight"
        # Unquantised, these are stored as [inputs, outputs].
        is_transposed = (scheme.packs_by_input and is_conv1d) or (
            config.get("model_type") == "gpt_oss" and len(shape) == 3
        )
        return replace(
            parts.codes,
            name=parts.name,
            shape=(*shape[:-2], *shape[-2:][::-1]) if is_transposed else shape,
            read=lambda: QuantizedWeight([scheme.read(parts)]),
            is_decoded=True,
            is_transposed=is_transposed and len(shape) > 1,
        )


def _has_idle_bias(parts: Parts, config: Mapping[str, Any]) -> bool:
    """Whether the layer has the bias of zeros that AutoGPTQ gives to a layer that has none."""
    bias = parts.get("bias")
    is_declared = config.get("mlp_bias" if ".mlp." in parts.name else "attention_bias")
    if not bias or is_declared or bias.dtype not in FLOATS or len(bias.shape) != 1:
        return False
    return not parts.listing.read_bytes(bias).strip(b"\0")
