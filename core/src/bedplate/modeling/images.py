"""How the rows of images reach a model: through weights that the worker fills for each step.

An image's token gets an id beyond the vocabulary, which indexes those weights. So a model needs no
op of its own for images, and a runner may split, pad and capture such a step as any other.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from bedplate.plugin import Batch, Config, Layer, Model, WeightSpec

if TYPE_CHECKING:
    from torch import Tensor


def image_specs(config: Config) -> list[WeightSpec]:
    """Return this rank's weights for rows: those for the embedding, then each deep layer's."""
    import torch

    if config.images is None or config.placement.pipeline_rank:
        return []
    shape = config.settings.max_num_batched_tokens, config.model.hidden_size
    zeros = partial(torch.zeros((), device="cpu").expand, shape)
    return [
        WeightSpec(name=f"image_rows.{depth}", role="inflow", shape=shape, compute=zeros)
        for depth in range(1 + config.images.num_deep_layers)
    ]


def first_image_id(config: Config) -> int:
    """Return the first id that is beyond every rank's share of the vocabulary."""
    return config.model.vocab_size * config.settings.tensor_parallel_size


class ImageRowsAdder:
    """Adds each image token's row, of one depth, to the hidden states."""

    def __init__(self, model: Model, depth: int) -> None:
        self._ops, self._first_id = model.ops, first_image_id(model.config)
        self._rows = model.weights.get(f"image_rows.{depth}")

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        if self._rows is None:
            return hidden
        ops = self._ops
        return ops.add(hidden, ops.embed_share(batch.token_ids, self._rows, self._first_id))

    def after(self, layer: Layer) -> Layer:
        """Return the layer, followed by this if there are such rows."""

        def run(hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
            return self(layer(hidden, batch, layer_cache), batch)

        return layer if self._rows is None else run
