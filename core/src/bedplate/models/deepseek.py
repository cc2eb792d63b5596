"""DeepSeek-V2 and V3: latent attention, and experts beside a shared MLP."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bedplate.models.decoder import Decoder
from bedplate.models.deepseek_config import read_deepseek_spec
from bedplate.models.fields import Fields
from bedplate.models.layer_weights import LayerWeights
from bedplate.plugin import LatentAttentionSpec, ModelSpec, WeightSpec

if TYPE_CHECKING:
    from torch import Tensor

_LAYER_NUMBER = re.compile(r"model\.layers\.(\d{1,9})\.")


class DeepseekV2(Decoder):
    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        return read_deepseek_spec(Fields(raw), is_v3=False)

    @classmethod
    def block_weights(cls, layer: LayerWeights) -> Iterator[WeightSpec]:
        model, experts = layer.model, layer.model.experts
        assert experts
        yield from _attention_weights(layer)
        if layer.index < model.details["dense_layers"]:
            yield from layer.mlp("mlp", model.intermediate_size)
            return
        yield from layer.experts()
        if experts.scoring == "sigmoid":
            stored = "mlp.gate.e_score_correction_bias"
            yield layer.copied("router_bias", "parameter", stored, experts.num_experts)
        if shared := model.details["shared_experts"]:
            yield from layer.mlp("mlp.shared_experts", shared * experts.intermediate_size)


class DeepseekV3(DeepseekV2):
    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        return read_deepseek_spec(Fields(raw), is_v3=True)

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        """The layer after the last one guesses a further token, which nothing here asks for."""
        found = _LAYER_NUMBER.match(stored_name)
        is_extra = found and int(found[1]) == len(spec.layers)
        return None if is_extra else super().source_name(stored_name, spec)


def _attention_weights(layer: LayerWeights) -> Iterator[WeightSpec]:
    spec, hidden, details = (
        layer.spec_as(LatentAttentionSpec),
        layer.model.hidden_size,
        layer.model.details,
    )
    heads, latent, rope = spec.num_heads, spec.latent_size, spec.rope_size
    key, value, rank = details["key_size"], details["value_size"], details["query_rank"]
    # `Ops.rotary` pairs halves. Reordering the queries and the keys alike changes no score.
    order = (
        [*range(0, rope, 2), *range(1, rope, 2)]
        if layer.has("rotates_neighbours")
        else [*range(rope)]
    )

    def reordered(weights: Iterator[WeightSpec], rows: list[int]) -> Iterator[WeightSpec]:
        return (replace(weight, arrange=lambda stored: stored[rows]) for weight in weights)

    def by_head(stored: Tensor) -> Tensor:
        return stored.view(heads, key + value, latent)

    bias = layer.has("qkv_bias")
    if rank:
        yield from layer.linear("q_down", {"self_attn.q_a_proj": rank}, hidden, bias=bias)
        yield from layer.norm("q_norm", "self_attn.q_a_layernorm", rank)
    starts = range(0, heads * (key + rope), key + rope)
    plain_rows = [start + row for start in starts for row in range(key)]
    rotated_rows = [start + key + row for start in starts for row in order]
    query = {"self_attn.q_b_proj" if rank else "self_attn.q_proj": heads * (key + rope)}
    yield from reordered(layer.linear("query", query, rank or hidden), plain_rows + rotated_rows)

    kv_down = layer.linear(
        "kv_down", {"self_attn.kv_a_proj_with_mqa": latent + rope}, hidden, bias=bias
    )
    yield from reordered(kv_down, [*range(latent), *(latent + row for row in order)])
    yield from layer.norm("latent_norm", "self_attn.kv_a_layernorm", latent)
    up = {"self_attn.kv_b_proj.weight": (heads * (key + value), latent)}
    yield layer.made("key_up", "stack", (heads, latent, key), up, lambda x: by_head(x)[:, :key].mT)
    yield layer.made("value_up", "stack", (heads, value, latent), up, lambda x: by_head(x)[:, key:])
    yield from layer.attention_output(heads * value)
