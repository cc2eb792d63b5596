"""The `Model` class of every architecture that comes through transformers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, cast

from bedplate.plugin import (
    Batch,
    Cache,
    Config,
    Layer,
    Model,
    ModelSpec,
    Runner,
    UnsupportedError,
    WeightSpec,
)
from bedplate_transformers.blueprint import FallbackSpec
from bedplate_transformers.describing import describe

if TYPE_CHECKING:
    from torch import Tensor


class FallbackModel(Model):
    """A model that transformers defines. It runs only as a whole, as its spec's `capture` says."""

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        if (spec := describe(raw, "traced")) is None:
            raise UnsupportedError("config.json does not name a causal model of transformers.")
        return spec

    @classmethod
    def weight_specs(cls, config: Config) -> Sequence[WeightSpec]:
        from bedplate_transformers.sources import list_weights

        return list_weights(cast(FallbackSpec, config.model), config.max_model_len)

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        from bedplate_transformers.sources import source_name

        return source_name(cast(FallbackSpec, spec), stored_name)

    def wrap_runner(self, runner: Runner) -> Runner:
        from bedplate_transformers.runner import FallbackRunner

        return FallbackRunner(runner)

    def forward(self, batch: Batch, cache: Cache) -> Tensor:
        program = cast(FallbackSpec, self.config.model).blueprint.program
        return program.run(self.ops, self.weights, batch, cache) if program else self._refuse()

    def build_layer(self, index: int) -> Layer:
        return self._refuse

    def embed(self, batch: Batch) -> Tensor:
        self._refuse()

    def final_norm(self, hidden: Tensor) -> Tensor:
        self._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        model = self.config.model
        raise UnsupportedError(
            f"A runner took {model.architecture} apart, although its `capture` is "
            f"{model.capture!r}. Update or leave out the plugin that supplies that runner."
        )
