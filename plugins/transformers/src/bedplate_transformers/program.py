"""A forward pass as a list of calls to `Ops`, which a device can record as it does any model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from bedplate.plugin import Batch, Cache, Ops, Weight

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Result:
    """What an earlier instruction returned, or one `part` of that."""

    index: int
    part: int | None = None


@dataclass(frozen=True)
class Given:
    """An argument from outside the program: a weight, a layer's cache, the batch or its field."""

    kind: Literal["weight", "cache", "batch"]
    key: Any = None


@dataclass(frozen=True)
class Instruction:
    """A method of `Ops` and its arguments: each a `Result`, a `Given` or a constant."""

    op: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class RotaryTable:
    """A table that one of the model's rotary modules fills."""

    module: str
    size: int
    keywords: tuple[tuple[str, str | None], ...]
    """The module's arguments besides the positions, such as the kind of layer."""

    @property
    def name(self) -> str:
        return ".".join([self.module, *(value for _, value in self.keywords if value), "table"])


@dataclass(frozen=True)
class Program:
    """Instructions in the order in which they run. The last gives the logits."""

    instructions: tuple[Instruction, ...]
    tables: tuple[RotaryTable, ...]

    def run(self, ops: Ops, weights: Mapping[str, Weight], batch: Batch, cache: Cache) -> Tensor:
        results: dict[int, Any] = {}

        def resolve(argument: Any) -> Any:
            match argument:
                case Result(index, part):
                    return results[index] if part is None else results[index][part]
                case Given("weight", name):
                    return weights[name]
                case Given("cache", layer):
                    return cache.layers[layer]
                case Given("batch", name):
                    return getattr(batch, name) if name else batch
            return argument

        for index, instruction in enumerate(self.instructions):
            results[index] = getattr(ops, instruction.op)(*map(resolve, instruction.arguments))
            results = {key: x for key, x in results.items() if self._last_uses[key] > index}
        (logits,) = results.values()
        return logits  # type: ignore[no-any-return]

    @cached_property
    def _last_uses(self) -> dict[int, int]:
        """For each result, the last instruction that reads it. The logits outlive them all."""
        uses = {
            argument.index: index
            for index, instruction in enumerate(self.instructions)
            for argument in instruction.arguments
            if isinstance(argument, Result)
        }
        return uses | {len(self.instructions) - 1: len(self.instructions)}
