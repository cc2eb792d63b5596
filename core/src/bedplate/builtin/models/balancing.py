"""Rescales a decoder's channels, so that a model trained in a wider type fits the range of float16.

A channel can be divided by any factor if the weights that read it are multiplied by the same.
Training leaves these factors arbitrary, and bfloat16 does not mind, but float16 overflows on one
side and underflows on the other. The factors here are powers of two, so nothing is rounded.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from bedplate.plugin import AttentionSpec, LayerSpec, Model, ModelSpec, WeightSpec

if TYPE_CHECKING:
    from torch import Tensor

Reader: TypeAlias = Callable[[WeightSpec], "Tensor"]

_SMALLEST_SHIFT = 3
"""A channel is rescaled only if that would change it by this many powers of two, or more."""

# The matrices that read each norm's output.
_READERS_OF_NORMS = {
    "attention_norm": ("qkv", "kv_down", "q_down", "query", "recurrent_input"),
    "mlp_norm": ("gate_up", "up", "router", "experts_gate_up", "shared_router", "shared_gate_up"),
    "final_norm": ("head",),
}


class Balanced(Model):
    """A base for the decoders whose weights read each other as their canonical names say."""

    @classmethod
    def balance_weights(cls, read: Reader, specs: Sequence[WeightSpec], model: ModelSpec) -> Reader:
        return _balanced(read, specs, model)


def _balanced(read: Reader, specs: Sequence[WeightSpec], model: ModelSpec) -> Reader:
    """Return a reader of balanced weights, which holds a layer in memory until it is all read."""
    groups: dict[int | None, list[WeightSpec]] = {}
    for spec in specs:
        # A tied head is the embedding too, so it has to stay as it is.
        is_last = spec.name.startswith("final_norm") or spec.name == "head"
        if spec.name.startswith("layers."):
            groups.setdefault(int(spec.name.split(".")[1]), []).append(spec)
        elif is_last and not model.tied_embeddings and model.task == "generate":
            groups.setdefault(None, []).append(spec)
    group_of = {spec.name: key for key, group in groups.items() for spec in group}
    ready: dict[str, Tensor] = {}

    def read_balanced(spec: WeightSpec) -> Tensor:
        if spec.name not in group_of:
            return read(spec)
        if spec.name not in ready:
            key = group_of[spec.name]
            ready.update((each.name, read(each).clone()) for each in groups[key])
            weights = {each.name.rpartition(".")[2]: ready[each.name] for each in groups[key]}
            _balance_layer(weights, None if key is None else model.layers[key])
        return ready.pop(spec.name)

    return read_balanced


def _balance_layer(weights: Mapping[str, Tensor], layer: LayerSpec | None) -> None:
    """Balance one layer in place, or with no `layer`, the final norm and the head."""
    for norm, names in _READERS_OF_NORMS.items():
        # With `q_down`, the query is made from that and not from the norm.
        skipped = "query" if "q_down" in weights else None
        readers = [weights[name] for name in names if name in weights and name != skipped]
        if norm in weights:
            _balance_norm(_with_bias(weights, norm), readers)
    if isinstance(layer, AttentionSpec):
        _balance_attention(weights, layer)
    if "gate_up" in weights:
        ups = [x.chunk(2)[1] for x in _with_bias(weights, "gate_up")]
        _balance(ups, [weights["down"].T])
    for kind in ("experts", "shared"):
        stacks = weights.get(f"{kind}_gate_up", ()), weights.get(f"{kind}_down", ())
        for gate_up, down in zip(*stacks, strict=True):
            _balance([gate_up.chunk(2)[1]], [down.T])


def _balance_norm(norm: Sequence[Tensor], readers: Sequence[Tensor]) -> None:
    columns = [matrix.movedim(-1, 0) for matrix in readers]
    # A norm's weights are about 1, where a matrix's are much less.
    _balance(norm, columns, ratio=1 / _sizes(columns[0]).median())


def _balance_attention(weights: Mapping[str, Tensor], spec: AttentionSpec) -> None:
    heads, size = spec.num_kv_heads, spec.head_size
    sizes = [spec.num_heads * size, heads * size, heads * size]
    parts = (x[: sum(sizes)].split_with_sizes(sizes) for x in _with_bias(weights, "qkv"))
    queries, keys, values = zip(*parts, strict=True)
    if "k_norm" in weights:
        of_keys, of_queries = ([x[None] for x in _with_bias(weights, f"{n}_norm")] for n in "kq")
        _balance(of_keys, of_queries)
    else:  # A head's features are rotated into each other, so they share a factor.
        _balance([x.view(heads, -1) for x in keys], [x.view(heads, -1) for x in queries])
    output = weights["attention_output"]
    for head, columns in enumerate(output.view(len(output), heads, -1, size).permute(1, 3, 0, 2)):
        _balance([x[head * size : (head + 1) * size] for x in values], [columns])


def _balance(
    writers: Sequence[Tensor], readers: Sequence[Tensor], ratio: Tensor | float = 1
) -> None:
    """Rescale channels in place, until the first writer is about `ratio` times the first reader.

    `writers` produce the channels and `readers` consume them. Each has them on its first axis.
    """
    shifts = ((_sizes(writers[0]) / _sizes(readers[0]) / ratio).log2() / 2).round()
    shifts = shifts.nan_to_num(posinf=0, neginf=0)
    shifts[shifts.abs() < _SMALLEST_SHIFT] = 0
    if not shifts.any():
        return
    for tensors, factors in (writers, (-shifts).exp2()), (readers, shifts.exp2()):
        for tensor in tensors:
            tensor *= factors.view(-1, *[1] * (tensor.ndim - 1))


def _sizes(channels: Tensor) -> Tensor:
    """Return each channel's root mean square."""
    return channels.float().reshape(len(channels), -1).square().mean(dim=1).sqrt()


def _with_bias(weights: Mapping[str, Tensor], name: str) -> list[Tensor]:
    return [weights[key] for key in (name, f"{name}_bias") if key in weights]
