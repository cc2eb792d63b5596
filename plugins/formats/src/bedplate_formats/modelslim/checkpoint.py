"""A W8A8 checkpoint, presented to the core with the names and shapes of a plain one."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from bedplate.modeling import read_index, read_safetensors
from bedplate.plugin import ModelError, UnsupportedError
from bedplate.plugin.experimental import Repository, StoredTensor
from bedplate_formats.modelslim import matrices
from bedplate_formats.modelslim.description import FLOAT, STATIC, DescribedCheckpoint
from bedplate_formats.quantized.parts import Listing, Parts, damaged

_WEIGHTS = re.compile(r"(quant_model_weights?(_\w+)?|model)\.safetensors(\.index\.json)?")
_SUFFIXES = (
    *("weight", "bias", "input_scale", "input_offset", "deq_scale", "quant_bias"),
    *("weight_scale", "weight_offset"),
)


class W8A8Checkpoint(DescribedCheckpoint):
    scheme = "w8a8"

    def __init__(self, repository: Repository, description: Path, types: Mapping[str, str]) -> None:
        super().__init__(repository, description, types)
        self.weight_files = [self.folder / name for name in _weight_files(repository, description)]

    def tensors(self) -> Sequence[StoredTensor]:
        stored = read_safetensors(self.weight_files)
        listing = Listing(stored)
        merged: list[StoredTensor] = []
        spent = set[str]()
        for tensor in stored:
            stem, kind = tensor.name.removesuffix("weight"), self.types.get(tensor.name, FLOAT)
            if kind != FLOAT:
                parts = Parts(
                    name=tensor.name, stem=stem, suffixes=_SUFFIXES, codes=tensor, listing=listing
                )
                merged += _merge(parts, kind)
                spent.update(stem + suffix for suffix in _SUFFIXES)
            elif tensor.name.endswith(".weight") and stem + "bias" not in listing.tensors:
                merged.append(matrices.zero_bias(tensor))
        plain = [x for x in stored if x.name not in spent and not _is_repeated(x.name, listing)]
        return merged + [matrices.mark_if_zero(tensor, listing) for tensor in plain]

    def biases(self) -> Collection[str]:
        tensors = self.tensors() if self.has_weights else ()
        return [x.name for x in tensors if x.name.endswith(".bias") and not x.is_optional]


def _merge(parts: Parts, kind: str) -> Iterator[StoredTensor]:
    """Yield a matrix and its bias."""
    if parts.codes.dtype != "I8":
        raise damaged(parts.codes, f"has the type {parts.codes.dtype}, but is described as {kind}")
    parts.matrix_shape("weight")
    bias = parts.get("bias")
    bias = matrices.mark_if_zero(bias, parts.listing) if bias else matrices.zero_bias(parts.codes)
    if kind in STATIC:
        if bias.is_optional and matrices.seems_biased(parts):
            read_bias = partial(matrices.read_static_bias, parts)
            bias = replace(bias, dtype="F32", read=read_bias, is_optional=False)
        read = partial(matrices.read_static, parts, kind, is_biased=not bias.is_optional)
    else:
        scale = parts.require("weight_scale")
        if scale.shape[1:] not in ((), (1,)):
            raise UnsupportedError(
                f"The tensor {scale} has a scale for each group of inputs. Use an export that has "
                "one for each output."
            )
        read = partial(matrices.read_dynamic, parts)
    yield replace(parts.codes, read=read, is_decoded=True)
    yield bias


def _is_repeated(name: str, listing: Listing) -> bool:
    """Older exports store a smoothed norm twice, the second time under `.module`."""
    first = re.sub(r"\.module(\.\w+)$", r"\1", name)
    return first != name and first in listing.tensors


def _weight_files(repository: Repository, description: Path) -> list[str]:
    """Of several exports in one folder, take the one that is named as the description is."""
    kind = description.stem.removeprefix("quant_model_description")
    names = sorted(filter(_WEIGHTS.fullmatch, repository.files))
    own = [x for x in names if x.partition(".")[0].endswith(kind or "weights")] or names[::-1]
    if not own:
        raise ModelError(
            f"{repository.name} has {description.name}, but no quant_model_weights.safetensors "
            "and no index of its parts. Copy or download the checkpoint again."
        )
    return read_index(repository.folder / own[0]) if own[0].endswith(".json") else own[:1]
