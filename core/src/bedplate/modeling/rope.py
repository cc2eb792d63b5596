"""Rotary positions: their settings in `config.json`, old and new, and the table of angles."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from bedplate.modeling.fields import LARGEST_COUNT, Fields
from bedplate.plugin import (
    AttentionSpec,
    Config,
    EncoderAttentionSpec,
    LayerSpec,
    ModelSpec,
    RopeSpec,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

_ORIGINAL_LEN = "original_max_position_embeddings"

_SCALINGS = ("default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional")
_SHARE = "partial_rotary_factor"


def read_rope(
    fields: Fields, head_size: int, *, rotary_share: float | None = None
) -> tuple[RopeSpec, int]:
    """Return the rotary settings, and how many positions the model serves with them.

    A family that rotates only a part of each head passes `rotary_share`, its default for
    `partial_rotary_factor`. Otherwise the whole head rotates.
    """
    stated_len = fields.count("max_position_embeddings")
    # With both present the old spelling wins, as in transformers: model cards say to add it.
    rope = fields.section("rope_scaling")
    rope = rope if rope.raw else fields.section("rope_parameters")
    type_key = rope.spelling("rope_type", "type")
    scaling = rope.text(type_key, "default")
    if scaling not in _SCALINGS:
        raise rope.unsupported(type_key, f"Its RoPE scalings are: {', '.join(_SCALINGS)}.")
    # Other keys are ignored, as in transformers, unless they give a kind of layer its own settings.
    for key in rope.raw:
        if key.endswith("_attention") and key in rope:
            raise rope.unsupported(key)

    holders = (rope, fields, fields.section("rope_parameters"))
    share_holder = next((holder for holder in holders if _SHARE in holder), fields)
    share = share_holder.number(_SHARE, rotary_share or 1)
    # transformers' other families rotate the whole head, and fail if a scaling shortens the table.
    if not rotary_share and share != 1 and scaling not in ("default", "proportional"):
        raise share_holder.unsupported(_SHARE)
    size = int(head_size * share) if rotary_share and scaling != "proportional" else head_size
    if size % 2 or not 0 < size <= head_size:
        raise share_holder.invalid(_SHARE, f"must leave an even share of head_dim ({head_size})")
    theta_holder = next((holder for holder in holders if "rope_theta" in holder), fields)
    original_len = fields.count(_ORIGINAL_LEN, rope.count(_ORIGINAL_LEN, stated_len))
    parameters = _read_parameters(rope, scaling, original_len, stated_len, size)
    switches = parameters.get("short_factor") != parameters.get("long_factor")
    spec = RopeSpec(
        size=size,
        theta=theta_holder.number("rope_theta", 10000, above=1),
        scaling=scaling,
        parameters={**parameters, _SHARE: share} if scaling == "proportional" else parameters,
        short_context=original_len if switches else None,
    )
    if scaling not in ("linear", "yarn"):
        return spec, stated_len
    # These two are switched on by adding a factor, often with the stated length left as it was.
    stretched_len = int(original_len * spec.parameters["factor"])
    return spec, min(max(stated_len, stretched_len), LARGEST_COUNT)


def _read_parameters(
    rope: Fields, scaling: str, original_len: int, stated_len: int, size: int
) -> Mapping[str, Any]:
    if scaling == "default":
        return {}
    if scaling == "proportional":
        return {"factor": rope.number("factor", 1)}
    is_implied = scaling in ("yarn", "longrope")
    factor = rope.number("factor", stated_len / original_len if is_implied else None)
    parameters = {"factor": factor, _ORIGINAL_LEN: original_len}
    if scaling == "llama3":
        low = rope.number("low_freq_factor")
        high = rope.number("high_freq_factor", above=low)
        return parameters | {"low_freq_factor": low, "high_freq_factor": high}
    if scaling == "longrope":
        growth = math.log(max(factor, 1)) / math.log(max(original_len, 2))
        return parameters | {
            "attention_factor": rope.number("attention_factor", math.sqrt(1 + growth)),
            "short_factor": _read_pair_factors(rope, "short_factor", size // 2),
            "long_factor": _read_pair_factors(rope, "long_factor", size // 2),
        }
    if scaling == "yarn":
        return parameters | {
            "attention_factor": rope.number("attention_factor", _yarn_magnitude(rope, factor)),
            "beta_fast": _unless_zero(rope, "beta_fast") or 32.0,
            "beta_slow": _unless_zero(rope, "beta_slow") or 1.0,
            "truncate": rope.flag("truncate", True),
        }
    return parameters


def _read_pair_factors(rope: Fields, key: str, count: int) -> tuple[float, ...]:
    """Return what each pair's frequency is divided by."""
    factors = rope.raw.get(key)
    if not isinstance(factors, list) or len(factors) != count:
        raise rope.invalid(key, f"must be a list of {count} numbers")
    return tuple(rope.changed({key: each}).number(key) for each in factors)


def _yarn_magnitude(rope: Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    mscale, mscale_all_dim = _unless_zero(rope, "mscale"), _unless_zero(rope, "mscale_all_dim")
    if mscale and mscale_all_dim:
        return (1 + growth * mscale) / (1 + growth * mscale_all_dim)
    return 1 + growth


def _unless_zero(rope: Fields, key: str) -> float | None:
    """Return a YaRN parameter, or None where it is unset, which configs also write as zero."""
    return None if rope.raw.get(key) in (None, 0) else rope.number(key)


def _rotary_tables(model: ModelSpec) -> dict[str, RopeSpec]:
    """Return each RoPE of the whole model, by the name of its table."""
    tables = {"rotary_table": model.rope} if model.rope else {}
    for layer in model.whole.layers:
        if (rope := _own_rope(layer)) and rope not in tables.values():
            tables[f"rotary_table_{len(tables) + 1}"] = rope
    return tables


def rotary_table_name(model: ModelSpec, layer: LayerSpec) -> str | None:
    """Return the name of the table that a layer rotates by, if it rotates."""
    if isinstance(layer, AttentionSpec) and not layer.has_rope:
        return None
    rope = _own_rope(layer) or model.rope
    names = (name for name, each in _rotary_tables(model).items() if each == rope)
    return next(names, "rotary_table")


def rotary_table_specs(config: Config) -> list[WeightSpec]:
    """Return the table of the model's RoPE, and one for each other RoPE that its layers have."""
    spare = config.settings.max_num_batched_tokens if config.has_rope_rows else 0
    return [
        WeightSpec(
            name=name,
            role="rotary_table",
            shape=(config.max_model_len + spare, rope.size),
            sharding="replicated",
            compute=partial(_compute_table, rope, config.max_model_len, spare),
        )
        for name, rope in _rotary_tables(config.model).items()
    ]


def rows_in_three_axes(config: Config, positions: Tensor) -> Tensor:
    """Return rows of the model's rotary table, for `[tokens, 3]` of time, height and width."""
    import torch

    rope, images = config.model.rope, config.images
    assert rope
    assert images
    pairs = torch.arange(rope.size // 2, device="cpu")
    # The axes take the pairs in turn, and time takes those that the other two do not need.
    axes = pairs % 3 * (pairs // 3 < pairs.new_tensor(images.rope_sections)[pairs % 3])
    return _rows(rope, positions[:, axes].float(), config.max_model_len)


def _own_rope(layer: LayerSpec) -> RopeSpec | None:
    return layer.rope if isinstance(layer, AttentionSpec | EncoderAttentionSpec) else None


def _compute_table(rope: RopeSpec, num_positions: int, num_spare: int) -> Tensor:
    import torch

    positions = torch.arange(num_positions + num_spare, dtype=torch.float32, device="cpu")
    return _rows(rope, positions[:, None], num_positions)


def _rows(rope: RopeSpec, positions: Tensor, num_positions: int) -> Tensor:
    """Return cosines and sines. `positions` has one column, or one for each pair."""
    import torch

    # Models are trained on angles rounded to float32, so more precision here would be less right.
    pairs = torch.arange(rope.size // 2, dtype=torch.float32, device="cpu")
    angles = positions * _frequencies(rope, pairs, num_positions)
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    return table.mul_(rope.parameters.get("attention_factor", 1))


def _frequencies(rope: RopeSpec, pairs: Tensor, num_positions: int) -> Tensor:
    """Return each pair's radians per position, a blend of its plain and its slowed frequency."""
    plain: Tensor = 1 / rope.theta ** (2 * pairs / rope.size)
    slowed_share: Tensor | float
    match rope.scaling:
        case "linear":
            slowed_share = 1.0
        case "yarn":
            slowed_share = _yarn_share(rope, pairs)
        case "longrope":
            is_long = num_positions > rope.parameters[_ORIGINAL_LEN]
            factors = rope.parameters["long_factor" if is_long else "short_factor"]
            return plain / plain.new_tensor(factors)
        case "proportional":  # The slowest pairs stand still.
            plain[int(rope.parameters[_SHARE] * rope.size // 2) :] = 0
            slowed_share = 1.0
        case "llama3":
            turns = plain * (rope.parameters[_ORIGINAL_LEN] / math.tau)
            low, high = rope.parameters["low_freq_factor"], rope.parameters["high_freq_factor"]
            slowed_share = ((high - turns) / (high - low)).clamp(0, 1)
        case _:
            # "dynamic" too: it begins to differ past max_position_embeddings, which is the limit.
            return plain
    factor: float = rope.parameters["factor"]
    return plain / factor * slowed_share + plain * (1 - slowed_share)


def _yarn_share(rope: RopeSpec, pairs: Tensor) -> Tensor:
    """Return the weight of the slowed frequency in each pair's blend."""

    def pair_that_turns(times: float) -> float:
        """Return the index of the feature pair that rotates this often in the original context."""
        positions_per_radian = rope.parameters[_ORIGINAL_LEN] / (times * math.tau)
        return rope.size / 2 * math.log(positions_per_radian, rope.theta)

    first = pair_that_turns(rope.parameters["beta_fast"])
    last = pair_that_turns(rope.parameters["beta_slow"])
    if rope.parameters["truncate"]:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.size - 1)
    return ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
