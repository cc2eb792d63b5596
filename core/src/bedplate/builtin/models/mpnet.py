"""MPNet: RoBERTa without token types, and with a bias on each score by its tokens' distance."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from bedplate.builtin.models.bert import Roberta
from bedplate.modeling import Fields, WeightList
from bedplate.plugin import Config, EncoderAttentionSpec, ModelSpec, Section, Split, WeightSpec

if TYPE_CHECKING:
    from torch import Tensor

_BUCKETS, _LAST_BUCKETS_DISTANCE = 32, 128
_ATTENTION = re.compile(r"\.attention\.(attn\.[qkvo]|LayerNorm)\.")
_AS_IN_BERT = {
    "attn.q": "self.query",
    "attn.k": "self.key",
    "attn.v": "self.value",
    "attn.o": "output.dense",
    "LayerNorm": "output.LayerNorm",
}


class MPNet(Roberta):
    """All layers have the same bias."""

    transformers_classes = ("MPNetModel", "MPNetForMaskedLM", "MPNetForSequenceClassification")

    @classmethod
    def first_position(cls, fields: Fields) -> int:
        return 2

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        fields = Fields(raw)
        if fields.count("relative_attention_num_buckets", _BUCKETS) != _BUCKETS:
            raise fields.unsupported("relative_attention_num_buckets")
        spec = super().read_spec({"vocab_size": 30527, **raw})
        layers = (replace(cast(EncoderAttentionSpec, x), has_bias=True) for x in spec.layers)
        details = {**spec.details, "token_types": 0}
        return replace(spec, layers=tuple(layers), num_token_types=1, details=details)

    @classmethod
    def weight_specs(cls, config: Config) -> Sequence[WeightSpec]:
        weights, reach = WeightList(), config.model.max_positions - 1
        for index, layer in enumerate(config.model.layers):
            heads = cast(EncoderAttentionSpec, layer).num_heads
            weights.layer(index, "encoder.").fused(
                "relative_bias",
                "parameter",
                {"relative_attention_bias.weight": (_BUCKETS, heads)},
                (heads, 2 * reach + 1),
                arrange=partial(_by_distance, reach=reach),
                sharding=Split(0, (Section(heads, noun="attention heads"),)),
            )
        return [*super().weight_specs(config), *weights.specs]

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        renamed = _ATTENTION.sub(lambda found: f".attention.{_AS_IN_BERT[found[1]]}.", stored_name)
        return super().source_name(renamed, spec)


def _by_distance(buckets: Tensor, reach: int) -> Tensor:
    """Each direction has 16 buckets: one for each of the nearest 8, then ever wider ones."""
    import torch

    distances = torch.arange(-reach, reach + 1, device="cpu")
    sizes, half, exact = distances.abs(), _BUCKETS // 2, _BUCKETS // 4
    share = (sizes.clamp(min=exact) / exact).log() / math.log(_LAST_BUCKETS_DISTANCE / exact)
    wide = (exact + (share * (half - exact)).long()).clamp(max=half - 1)
    return buckets[torch.where(sizes < exact, sizes, wide) + half * (distances > 0)].T
