"""Builds the `WeightSpec`s for the kinds of module that checkpoints are made of."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from bedplate.plugin import (
    ModelError,
    ModelSpec,
    Sharding,
    Split,
    WeightRole,
    WeightSource,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

STORED_HEAD = "lm_head.weight"


class WeightList:
    """Collects a model's weights, for `Model.weight_specs` to return as `specs`.

    Each method takes the name that the model will use, and then the names in the checkpoint.
    """

    def __init__(self) -> None:
        self._specs: dict[str, WeightSpec] = {}
        self._prefix = self._stored_prefix = ""

    @property
    def specs(self) -> Sequence[WeightSpec]:
        return list(self._specs.values())

    def layer(self, index: int, stored_prefix: str) -> WeightList:
        """Return a view of this list that takes names within one layer.

        It puts `layers.N.` before the model's names, and `stored_prefix` before the checkpoint's.
        """
        view = WeightList()
        view._specs = self._specs
        view._prefix, view._stored_prefix = f"layers.{index}.", stored_prefix
        return view

    def tensor(
        self,
        name: str,
        role: WeightRole,
        stored_name: str,
        shape: tuple[int, ...],
        *,
        sharding: Sharding,
    ) -> None:
        """Add a weight that is one tensor of the checkpoint, unchanged."""
        self.fused(name, role, {stored_name: shape}, shape, sharding=sharding)

    def fused(
        self,
        name: str,
        role: WeightRole,
        stored_shapes: Mapping[str, tuple[int, ...]],
        shape: tuple[int, ...],
        *,
        sharding: Sharding,
        transposed: bool = False,
        interleaved: bool = False,
        row_order: tuple[int, ...] | None = None,
        arrange: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """Add a weight that is stacked from several tensors. `WeightSpec` explains the keywords."""
        source = partial(WeightSource, transposed=transposed, interleaved=interleaved)
        sources = tuple(
            source(name=self._stored_prefix + stored, shape=dims)
            for stored, dims in stored_shapes.items()
        )
        spec = WeightSpec(name=name, role=role, shape=shape, sources=sources, sharding=sharding)
        self.add(replace(spec, row_order=row_order, arrange=arrange))

    def add(self, spec: WeightSpec) -> None:
        """Add any weight, such as one that is computed. Its sources keep their names."""
        name = self._prefix + spec.name
        if name in self._specs:
            raise ModelError(f"The model lists the weight {name!r} twice. Rename one.")
        self._specs[name] = replace(spec, name=name)

    def linear(
        self,
        name: str,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        sharding: Sharding,
        bias: bool = False,
        transposed: bool = False,
        row_order: tuple[int, ...] | None = None,
    ) -> None:
        """Add a linear layer, fused from the stored modules that `outputs` names and sizes."""
        total = sum(outputs.values())
        matrices = {
            f"{module}.weight": (inputs, size) if transposed else (size, inputs)
            for module, size in outputs.items()
        }
        self.fused(
            name,
            "linear",
            matrices,
            (total, inputs),
            sharding=sharding,
            transposed=transposed,
            row_order=row_order,
        )
        if bias:
            biases = {f"{module}.bias": (size,) for module, size in outputs.items()}
            sharding = bias_sharding(sharding)
            self.fused(
                f"{name}_bias", "bias", biases, (total,), sharding=sharding, row_order=row_order
            )

    def norm(self, name: str, module: str, size: int, *, bias: bool = False) -> None:
        """Add a norm, which every rank holds whole."""
        self.tensor(name, "norm", f"{module}.weight", (size,), sharding="replicated")
        if bias:
            self.tensor(f"{name}_bias", "bias", f"{module}.bias", (size,), sharding="replicated")

    def vocabulary(self, model: ModelSpec, stored_embedding: str) -> None:
        """Add the embedding and the head. A tied head serves as both, and an embedder has none."""
        shape = (model.vocab_size, model.hidden_size)
        if not model.tied_embeddings:
            self.tensor("embedding", "embedding", stored_embedding, shape, sharding="vocabulary")
        if model.task == "embed":
            return
        stored_head = stored_embedding if model.tied_embeddings else STORED_HEAD
        self.tensor("head", "head", stored_head, shape, sharding="vocabulary")


def stored_bias(source: WeightSource) -> str:
    return source.name.removesuffix("weight") + "bias"


def added_bias(spec: WeightSpec) -> WeightSpec:
    """Return the bias that one of `ModelSpec.added_biases` has."""
    return WeightSpec(
        name=f"{spec.name}_bias",
        role="bias" if spec.role == "linear" else "parameter",
        shape=spec.shape[:1],
        sources=tuple(WeightSource(name=stored_bias(x), shape=x.shape[:1]) for x in spec.sources),
        row_order=spec.row_order,
        sharding=spec.sharding and bias_sharding(spec.sharding),
    )


def bias_sharding(matrix: Sharding) -> Sharding:
    """Return how the bias of a matrix is sharded."""
    # The outputs of a matrix that is split by its inputs are summed, so one rank adds the bias.
    return "first_rank" if isinstance(matrix, Split) and matrix.axis == 1 else matrix
