"""`W8A8SC`: ranks' shares, whose matrices the vendor has compressed for the 310P.

The shares may have been saved by vllm-ascend or by Bedplate, and keep the names of either.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from bedplate.modeling import read_safetensors
from bedplate.plugin import Config, ModelError, PortableWeight, WeightSpec
from bedplate.plugin.experimental import Repository, StoredTensor
from bedplate_formats.modelslim.description import DescribedCheckpoint
from bedplate_formats.modelslim.matrices import mark_if_zero, read_static_tensors
from bedplate_formats.quantized.parts import FLOATS, Listing, Parts, damaged

if TYPE_CHECKING:
    from torch import Tensor

_SCHEME = "w8a8-compressed"
_SHARE = re.compile(r"model-rank-(\d{1,4})-part-0\.safetensors")
_FUSED = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj"}
_TIED = ("lm_head.weight", "model.embed_tokens.weight")


class CompressedCheckpoint(DescribedCheckpoint):
    scheme = _SCHEME

    def __init__(self, repository: Repository, description: Path, types: Mapping[str, str]) -> None:
        super().__init__(repository, description, types)
        ranks = [int(found[1]) for name in repository.files if (found := _SHARE.fullmatch(name))]
        self.tensor_parallel_size = size = max(ranks, default=0) + 1
        self.weight_files = [
            self.folder / f"model-rank-{rank}-part-0.safetensors" for rank in range(size)
        ]

    def tensors(self) -> Sequence[StoredTensor]:
        return read_safetensors(self.weight_files[:1])

    def biases(self) -> Collection[str]:
        """A matrix's own is in its `quant_bias`, but ours list it too."""
        listing = Listing(self.tensors() if self.has_weights else ())
        tensors = [mark_if_zero(tensor, listing) for tensor in listing.tensors.values()]
        theirs = [x.name for x in tensors if x.name.endswith("norm.bias") and not x.is_optional]
        ours = [x.name.removesuffix(".weight") for x in tensors if x.name.endswith("_bias.weight")]
        return theirs + ours

    def read_shard(
        self, config: Config, specs: Sequence[WeightSpec]
    ) -> Mapping[str, Callable[[], PortableWeight]]:
        shares = [Listing(read_safetensors([path])) for path in self.weight_files]
        own = shares[config.placement.tensor_rank]
        readers: dict[str, Callable[[], PortableWeight]] = {}
        for spec in specs:
            tensor = _find(spec, own, is_tied=config.model.tied_embeddings)
            stem = tensor.name.removesuffix("weight")
            parts = Parts(name=tensor.name, stem=stem, suffixes=(), codes=tensor, listing=own)
            if tensor.dtype == "I8":
                readers[spec.name] = partial(_read_compressed, parts, spec.shape)
            elif spec.role in ("embedding", "head"):
                first = config.placement.tensor_rank * spec.shape[0]
                readers[spec.name] = partial(_read_vocabulary, shares, tensor, first, spec.shape)
            else:
                readers[spec.name] = partial(_read_plain, tensor, spec.shape)
        if config.settings.pipeline_parallel_size == 1:
            _check_layers(own, len(config.model.layers))
        return readers


def _find(spec: WeightSpec, share: Listing, *, is_tied: bool) -> StoredTensor:
    module, _, suffix = spec.sources[0].name.rpartition(".")
    parent, dot, last = module.rpartition(".")
    theirs = f"{parent}{dot}{_FUSED.get(last, last) if len(spec.sources) > 1 else last}.{suffix}"
    # Of two names for one tensor, vllm-ascend keeps one.
    names = [theirs, *(_TIED if is_tied and spec.name == "head" else ()), f"{spec.name}.weight"]
    for name in filter(share.tensors.get, names):
        return share.tensors[name]
    raise ModelError(
        f"This rank's share lacks the tensor {theirs!r}. Check that config.json and the weights "
        "belong to the same model."
    )


def _check_layers(share: Listing, count: int) -> None:
    for name, tensor in share.tensors.items():
        if re.match(rf"(model\.)?layers\.{count}\.", name):
            raise damaged(tensor, f"is beyond the model's {count} layers")


def _read_compressed(parts: Parts, shape: tuple[int, ...]) -> PortableWeight:
    import torch

    if len(shape) != 2 or len(parts.codes.shape) != 1 or parts.codes.shape[0] > shape[0] * shape[1]:
        raise damaged(parts.codes, f"is not a compressed matrix of {list(shape)}")
    outputs, inputs = shape
    index = parts.read("index", ("I8",), (8 * -(-inputs // 256) * -(-outputs // 128),))
    static = read_static_tensors(parts, outputs)
    offset = static["input_offset"].to(torch.int8)
    if offset != static["input_offset"]:
        raise damaged(parts.require("input_offset"), "is not a whole number that fits int8")
    tensors = {
        **static,
        "weight": parts.read("weight", ("I8",), parts.codes.shape),
        "index": index,
        "input_offset": offset,
        "deq_scale": static["deq_scale"].contiguous().view(torch.int32).long(),
    }
    return PortableWeight(scheme=_SCHEME, tensors=tensors)


def _read_vocabulary(
    shares: Sequence[Listing], own: StoredTensor, first: int, shape: tuple[int, ...]
) -> PortableWeight:
    """vllm-ascend pads the vocabulary further than we do, so the ranks' rows are cut anew."""
    import torch

    if own.shape[1:] != shape[1:] or own.shape[0] < shape[0]:
        raise damaged(own, f"has the shape {list(own.shape)}, not {list(shape)}")
    rows = torch.cat([_floats(share.tensors.get(own.name, own), own.shape) for share in shares])
    return PortableWeight(scheme="plain", tensors={"weight": rows[first : first + shape[0]]})


def _read_plain(tensor: StoredTensor, shape: tuple[int, ...]) -> PortableWeight:
    return PortableWeight(scheme="plain", tensors={"weight": _floats(tensor, shape)})


def _floats(tensor: StoredTensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.dtype not in FLOATS or tensor.shape != shape:
        raise damaged(tensor, f"is not floats in the shape {list(shape)}")
    return cast("Tensor", tensor.read())
