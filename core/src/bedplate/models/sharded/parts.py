"""Writing one rank's weights as parts."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError

from bedplate.models.files import checksum, is_plain_name
from bedplate.models.layout import WEIGHTS
from bedplate.models.sharded.manifest import Part
from bedplate.plugin import PortableWeight, RequestError, SavedTensor

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_PATTERN = "model-rank-{rank}-part-{part}.safetensors"
# A part is in memory while it is written.
DEFAULT_MAX_SIZE = 2 << 30

_FIELD = re.compile(r"\{(rank|part)(:0\d?\dd)?\}")


@dataclass(frozen=True)
class Shard:
    """What one rank wrote."""

    schemes: dict[str, str] = field(default_factory=dict)
    parts: dict[str, Part] = field(default_factory=dict)
    tensors: list[SavedTensor] = field(default_factory=list)


def check_pattern(pattern: object) -> str:
    if not (
        isinstance(pattern, str)
        and pattern.endswith(".safetensors")
        and is_plain_name(_FIELD.sub("0", pattern))
        and pattern != WEIGHTS  # Other programs would take it for their own format.
    ):
        raise RequestError(
            f"The pattern {pattern!r} cannot name parts. Use letters, digits, '_.+-', {{rank}} and "
            f"{{part}}, and end in .safetensors, as in {DEFAULT_PATTERN}.",
            "pattern",
        )
    return pattern


def write_parts(
    folder: Path,
    weights: Iterable[tuple[str, PortableWeight]],
    rank: int,
    pattern: str,
    max_size: int,
) -> Shard:
    from safetensors.torch import save_file

    shard = Shard()

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for weight, portable in weights:
            shard.schemes[weight] = portable.scheme
            for key, tensor in portable.tensors.items():
                name, dtype = f"{weight}.{key}", str(tensor.dtype).removeprefix("torch.")
                saved = SavedTensor(name=name, dtype=dtype, shape=tuple(tensor.shape), rank=rank)
                shard.tensors.append(saved)
                yield name, tensor.contiguous()

    for number, group in enumerate(group_by_size(tensors(), max_size)):
        path = folder / pattern.format(rank=rank, part=number)
        if path.name in shard.parts:
            raise RequestError(
                f"There are several parts, so the pattern {pattern!r} needs {{part}} in it.",
                "pattern",
            )
        try:
            save_file(group, path)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        group.clear()
        shard.parts[path.name] = Part(
            rank=rank, size_bytes=path.stat().st_size, sha256=checksum(path)
        )
    return shard


def group_by_size(
    tensors: Iterable[tuple[str, Tensor]], max_size: int
) -> Iterator[dict[str, Tensor]]:
    """A new part starts where the next tensor would not fit, so a larger one is by itself."""
    group: dict[str, Tensor] = {}
    size_bytes = 0
    for name, tensor in tensors:
        if group and size_bytes + tensor.nbytes > max_size:
            yield group
            group, size_bytes = {}, 0
        group[name] = tensor
        size_bytes += tensor.nbytes
    yield group
