"""The base class of models, each of which is written once for every device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

    from bedplate.plugin.cache import Cache
    from bedplate.plugin.config import Config
    from bedplate.plugin.ops import Ops
    from bedplate.plugin.runner import Runner
    from bedplate.plugin.spec import ModelSpec
    from bedplate.plugin.step import Batch
    from bedplate.plugin.weights import Weight, WeightSpec

Layer: TypeAlias = "Callable[[Tensor, Batch, Any], Tensor]"
"""Takes the hidden states, the batch and its entry in `Cache.layers`; returns hidden states."""


class Model(ABC):
    """A model architecture: how to read its config, which weights it has, and its forward pass.

    A model computes only through `ops`, keeps no state, and never looks at a tensor's values.
    That is what lets a device compile, capture or record it, whole or layer by layer.
    The class methods run before torch is imported, so its module must not import torch.
    """

    is_divisible: ClassVar[bool] = False
    """Whether the model can be sharded among ranks.

    If so, each weight has a `sharding` or a canonical name, and the outputs of attention and of
    each MLP pass through `ops.all_reduce`.
    """
    transformers_classes: ClassVar[tuple[str, ...]] = ()
    """The classes of transformers that this one reproduces, such as `LlamaForCausalLM`.

    A config that names one of them is refused if transformers would run it as another model,
    because of its `auto_map` or its `model_type`.
    """
    ported_model_types: ClassVar[tuple[str, ...]] = ()
    """The values of `model_type` for which `auto_map` is ignored, since that code is ported."""
    unsupported_variants: ClassVar[Mapping[str, str]] = {}
    """Related architectures that are not implemented, each with the reason to give the user."""

    def __init__(self, config: Config, weights: Mapping[str, Weight], ops: Ops) -> None:
        self.config = config
        self.weights = weights
        """By the names in `weight_specs`. A pipeline stage numbers its own layers from 0."""
        self.ops = ops
        self.layers: Sequence[Layer] = [
            self.build_layer(index) for index in range(len(config.model.layers))
        ]
        # A pipeline stage lacks one or both ends of the model. They are replaced here, and not in
        # `forward`, because a runner may call them itself.
        if config.placement.pipeline_rank:
            self.embed = lambda batch: ops.embed(batch.token_ids, weights["inflow"])  # type: ignore[method-assign]
        if config.model.feeds_stage:
            self.final_norm = lambda hidden: hidden  # type: ignore[method-assign]
            self.logits = lambda normed: normed  # type: ignore[method-assign]

    @classmethod
    @abstractmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        """Describe the model in a parsed `config.json`.

        Raise `UnsupportedError`, naming it, for a feature that this class does not implement,
        and `ModelError` for a value that is missing or makes no sense.
        """

    @classmethod
    @abstractmethod
    def weight_specs(cls, config: Config) -> Sequence[WeightSpec]:
        """List the weights. A checkpoint tensor that none of them uses is an error."""

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        """Return what `weight_specs` calls a checkpoint's tensor, or None to skip the tensor.

        That is the name of a source or, for a tensor that is a whole weight as it stands, the
        name of the weight.
        """
        return stored_name

    @classmethod
    def without_head(cls, spec: ModelSpec, labels: tuple[str, ...]) -> ModelSpec | None:
        """Return a language model's spec as an embedder, or with `labels` as a classifier.

        Return None if this class cannot run as one.
        """
        return None

    @classmethod
    def balance_weights(
        cls, read: Callable[[WeightSpec], Tensor], specs: Sequence[WeightSpec], model: ModelSpec
    ) -> Callable[[WeightSpec], Tensor] | None:
        """Return a reader of weights rescaled to fit float16, or None to load them as they are.

        Called when a checkpoint of a wider type is run in float16. `read` gives the values of any
        of `specs`, which are this rank's. The model must still compute the same function.
        """
        return None

    @abstractmethod
    def build_layer(self, index: int) -> Layer:
        """Return one layer.

        The layer should hold its `Weight`s and not its index, so that a compiler can use one graph
        for all layers.
        """

    @abstractmethod
    def embed(self, batch: Batch) -> Tensor:
        """Return the first layer's input, `[tokens, hidden]`."""

    def embed_tokens(self, batch: Batch) -> Tensor:
        """Return the tokens' rows of the embedding, which in a tied model is the head.

        An image's tokens get zeros.
        """
        table = self.weights.get("embedding") or self.weights["head"]
        if self.config.settings.tensor_parallel_size == 1 and not self.config.images:
            return self.ops.embed(batch.token_ids, table)
        first_id = self.config.placement.tensor_rank * self.config.model.vocab_size
        return self.ops.all_reduce(self.ops.embed_share(batch.token_ids, table, first_id))

    @abstractmethod
    def final_norm(self, hidden: Tensor) -> Tensor:
        """Normalise rows of the last layer's output."""

    def logits(self, normed: Tensor) -> Tensor:
        """Return `[rows, output_size]` for rows that have been through `final_norm`."""
        return self.ops.logits(normed, self.weights["head"])

    def forward(self, batch: Batch, cache: Cache) -> Tensor:
        """Return the logits of `batch.rows`, and bring the cache up to date."""
        if "adapters" in self.config.features:
            self.ops.select_adapters(batch)
        hidden = self.embed(batch)
        for layer, layer_cache in zip(self.layers, cache.layers, strict=True):
            hidden = layer(hidden, batch, layer_cache)
        return self.logits(self.final_norm(self.ops.select_rows(hidden, batch.rows)))

    def wrap_runner(self, runner: Runner) -> Runner:
        """Return the runner that plugins wrap, given the one that calls `forward` op by op.

        A model whose `capture` is "none" can run its steps there, and keep state for sequences.
        """
        return runner

    def with_ops(self, ops: Ops) -> Model:
        """Return a copy of the model that shares these weights and computes through other ops."""
        return type(self)(self.config, self.weights, ops)
