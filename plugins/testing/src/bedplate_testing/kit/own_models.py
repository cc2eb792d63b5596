"""The kit's own model classes, for the features that no built-in family needs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from bedplate.modeling import (
    Attention,
    Decoder,
    DecoderLayer,
    Fields,
    GatedMlp,
    LayerContext,
    WeightList,
    read_decoder_spec,
)
from bedplate.plugin import (
    Batch,
    Cache,
    Config,
    ImageSpec,
    Layer,
    MemoryTag,
    Model,
    ModelError,
    ModelSpec,
    Ops,
    Runner,
    Step,
    Weight,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

IMAGE_TOKEN = 0
TENSOR_DTYPES = {"gains": "float32", "order": "int64"}
"""The weights of the role `tensor` that a `TorchLlama` has, and the type that each must keep."""


class Witness(Runner):
    """The innermost runner. It keeps the real steps that reach it."""

    def __init__(self, inner: Runner) -> None:
        super().__init__(inner)
        self.steps: list[Step] = []

    def run(self, step: Step) -> Tensor:
        if step.kind == "real":
            self.steps.append(step)
        return self.inner.run(step)


class WitnessedLlama(Decoder):
    """Llama, with a `Witness` beneath the plugins' runners."""

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        return replace(read_decoder_spec(Fields(raw)), is_standard=True)

    @classmethod
    def list_layer_weights(cls, weights: WeightList, model: ModelSpec, index: int) -> None:
        DecoderLayer.list_weights(weights, model)
        Attention.list_weights(weights, model, index)
        GatedMlp.list_weights(weights, model)

    def make_layer(self, layer: LayerContext) -> Layer:
        return DecoderLayer(layer, Attention(layer), GatedMlp(layer))

    def wrap_runner(self, runner: Runner) -> Runner:
        return Witness(runner)


class ShiftedLlama(WitnessedLlama):
    """Llama with the biases that the config lists, as a quantiser's smoothing leaves them."""

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        return replace(super().read_spec(raw), added_biases=frozenset(raw["added_biases"]))


class TorchLlama(WitnessedLlama):
    """Llama with torch code after each layer. It refuses the calls that its `capture` rules out."""

    is_divisible = False

    def __init__(self, config: Config, weights: Mapping[str, Weight], ops: Ops) -> None:
        super().__init__(config, weights, ops)
        self._own_layers = self.layers
        self.layers = [partial(self._refuse, "layers")] * len(self.layers)

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        return replace(super().read_spec(raw), is_standard=False, capture=raw["capture"])

    @classmethod
    def weight_specs(cls, config: Config) -> Sequence[WeightSpec]:
        size = config.model.hidden_size
        own = partial(WeightSpec, role="tensor", shape=(size,), sharding="replicated")
        return [
            *super().weight_specs(config),
            own(name="gains", compute=partial(_gains, size)),
            own(name="order", compute=partial(_order, size)),
        ]

    def wrap_runner(self, runner: Runner) -> Runner:
        return Witness(runner if self.config.model.capture == "whole" else _OwnRunner(runner))

    def embed(self, batch: Batch) -> Tensor:
        self._refuse("embed")

    def final_norm(self, hidden: Tensor) -> Tensor:
        self._refuse("final_norm")

    def forward(self, batch: Batch, cache: Cache) -> Tensor:
        if self.config.model.capture == "none":
            self._refuse("forward")
        return self.compute(batch, cache)

    def compute(self, batch: Batch, cache: Cache) -> Tensor:
        """Return the logits. A forward that may be recorded runs its torch code through `apply`."""
        ops, is_whole = self.ops, self.config.model.capture == "whole"
        hidden = super().embed(batch)
        for layer, layer_cache in zip(self._own_layers, cache.layers, strict=True):
            hidden = layer(hidden, batch, layer_cache)
            hidden = (
                ops.apply("shuffle", self._shuffle, hidden) if is_whole else self._shuffle(hidden)
            )
        return self.logits(super().final_norm(ops.select_rows(hidden, batch.rows)))

    def _shuffle(self, x: Tensor) -> Tensor:
        # The oracle of a quantised model gets every weight as floats.
        order = self.weights["order"].data.long()
        shuffled: Tensor = x.index_select(1, order) * self.weights["gains"].data
        return shuffled.to(x.dtype)

    def _refuse(self, part: str, *_: object) -> NoReturn:
        capture = self.config.model.capture
        raise ModelError(f"A runner called Model.{part}, although the capture is {capture!r}.")


class _OwnRunner(Runner):
    """Runs the steps of a `TorchLlama` whose `capture` is "none"."""

    _cache: Cache | None = None

    def bind(self, cache: Cache) -> None:
        self._cache = cache
        super().bind(cache)

    def release(self, tags: Collection[MemoryTag]) -> None:
        if "kv_cache" in tags:
            self._cache = None
        super().release(tags)

    def run(self, step: Step) -> Tensor:
        model = self.model
        assert isinstance(model, TorchLlama)
        if self._cache is None:
            raise ModelError("A runner passed a step to its inner one, but not Runner.bind.")
        return model.compute(model.ops.prepare(step, self._cache), self._cache)


def _gains(size: int) -> Tensor:
    import torch

    return torch.linspace(0.7, 1.3, size, dtype=torch.float32, device="cpu")


def _order(size: int) -> Tensor:
    import torch

    return torch.arange(size, device="cpu").roll(5)


class SeeingLlama(WitnessedLlama):
    """Llama, taking images with positions in three axes, and further rows after its first layer."""

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        images = ImageSpec(
            token_id=IMAGE_TOKEN,
            num_deep_layers=1,
            rope_sections=(12, 10, 10),
            is_bidirectional=Fields(raw).flag("sees_ahead", False),
        )
        return replace(super().read_spec(raw), images=images)


OWN_MODELS: Mapping[str, type[Model]] = {
    family.__name__: family for family in (WitnessedLlama, ShiftedLlama, TorchLlama, SeeingLlama)
}
