"""Weight specs for the kinds of module that checkpoints are made of."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from bedplate.plugin import ModelSpec, WeightRole, WeightSource, WeightSpec

STORED_HEAD = "lm_head.weight"


def copied(name: str, role: WeightRole, stored_name: str, *shape: int) -> WeightSpec:
    """A weight that is one tensor of the checkpoint, as it is."""
    source = WeightSource(name=stored_name, shape=shape)
    return WeightSpec(name=name, role=role, shape=shape, sources=(source,))


def linear_specs(
    name: str, outputs: Mapping[str, int], inputs: int, *, bias: bool, transposed: bool = False
) -> Iterator[WeightSpec]:
    """One linear layer, fused from the stored modules that `outputs` names and sizes."""
    total = sum(outputs.values())
    matrices = tuple(
        WeightSource(
            name=f"{module}.weight",
            shape=(inputs, size) if transposed else (size, inputs),
            transposed=transposed,
        )
        for module, size in outputs.items()
    )
    yield WeightSpec(name=name, role="linear", shape=(total, inputs), sources=matrices)
    if bias:
        biases = tuple(
            WeightSource(name=f"{module}.bias", shape=(size,)) for module, size in outputs.items()
        )
        yield WeightSpec(name=f"{name}_bias", role="bias", shape=(total,), sources=biases)


def norm_specs(name: str, module: str, size: int, *, bias: bool = False) -> Iterator[WeightSpec]:
    yield copied(name, "norm", f"{module}.weight", size)
    if bias:
        yield copied(f"{name}_bias", "bias", f"{module}.bias", size)


def vocabulary_specs(spec: ModelSpec, stored_embedding: str) -> Iterator[WeightSpec]:
    """The head and, unless the head serves as both, the embedding."""
    shape = (spec.vocab_size, spec.hidden_size)
    if spec.tied_embeddings:
        yield copied("head", "head", stored_embedding, *shape)
    else:
        yield copied("embedding", "embedding", stored_embedding, *shape)
        yield copied("head", "head", STORED_HEAD, *shape)
