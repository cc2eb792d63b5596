"""A pipeline's stage, as a model that any runner can run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from bedplate.plugin import Batch, Config, Model, Ops, Weight

if TYPE_CHECKING:
    from torch import Tensor

INFLOW = "inflow"


def build_model(
    model_class: type[Model], config: Config, weights: Mapping[str, Weight], ops: Ops
) -> Model:
    overrides: dict[str, object] = {}
    if config.placement.pipeline_rank:
        overrides["embed"] = _read_inflow
    if config.model.feeds_stage:
        overrides["final_norm"] = overrides["logits"] = _hand_on
    if overrides:
        model_class = type(model_class.__name__, (model_class,), overrides)
    return model_class(config, weights, ops)


def _read_inflow(model: Model, batch: Batch) -> Tensor:
    return model.ops.embed(batch.token_ids, model.weights[INFLOW])


def _hand_on(model: Model, hidden: Tensor) -> Tensor:
    return hidden
