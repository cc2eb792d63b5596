"""What the families with recurrent layers have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from bedplate.modeling import Fields, WeightList
from bedplate.plugin import RecurrentSpec, Section, ShortConvSpec, Split

if TYPE_CHECKING:
    from torch import Tensor

_ATTENTION = ("full_attention", "attention")


def read_recurrent_layers(
    fields: Fields, default: Sequence[bool], names: Sequence[str] = ("linear_attention", "mamba")
) -> Sequence[bool]:
    """Return, for each layer, whether it is recurrent. `names` are the config's for that kind."""
    key = fields.spelling("layers_block_type", "layer_types")
    if key not in fields:
        return default
    kinds = fields.texts(key)
    if unknown := sorted(set(kinds) - {*names, *_ATTENTION}):
        raise fields.unsupported(key, f"Choose a model without {unknown[0]} layers.")
    if len(kinds) != len(default):
        raise fields.invalid(key, f"must have num_hidden_layers ({len(default)}) entries")
    return [kind in names for kind in kinds]


def recurrent_sections(spec: RecurrentSpec) -> tuple[Section, Section, Section]:
    """Return the sections for the keys or queries, for the values, and for one number a head."""
    return (
        Section(spec.num_groups, spec.key_size, noun="groups of recurrent heads", may_repeat=True),
        Section(spec.num_heads, spec.value_size, noun="recurrent heads"),
        Section(spec.num_heads, noun="recurrent heads"),
    )


def list_taps(
    weights: WeightList,
    spec: RecurrentSpec | ShortConvSpec,
    module: str,
    *sections: Section,
    bias: bool,
) -> None:
    """List the convolution as `Ops.causal_conv` takes it: a row for each token, then the bias."""
    size, width = spec.conv_size, spec.conv_width
    stored: dict[str, tuple[int, ...]] = {f"{module}.weight": (size, 1, width)}
    if bias:
        stored[f"{module}.bias"] = (size,)

    def as_taps(values: Tensor) -> Tensor:
        values = values.flatten()
        taps = values.new_zeros(width + 1, size)
        taps[:width] = values[: size * width].view(size, width).T
        if bias:
            taps[width] = values[size * width :]
        return taps

    shape, split = (width + 1, size), Split(1, sections)
    weights.fused("taps", "parameter", stored, shape, arrange=as_taps, sharding=split)


def list_rates(weights: WeightList, heads: Section, *stored_names: str) -> None:
    """List the parameters that have one number for each head, as the rows of `rates`."""
    stored, shape = dict.fromkeys(stored_names, (heads.count,)), (len(stored_names), heads.count)
    weights.fused("rates", "parameter", stored, shape, sharding=Split(1, (heads,)))
