"""Refuses the sizes in a damaged config, before the survey spends time and memory on them."""

from __future__ import annotations

import re
from typing import Any

from bedplate.modeling import MAX_LAYERS, Fields
from bedplate.plugin import ModelError

# transformers makes a Python object for each of these, even without weights.
_MOST_OF = {
    r"(num|n|decoder|encoder)_(\w+_)?layers?": MAX_LAYERS,
    r"(\w+_)?(num|n)_(\w+_)?(experts|labels)": 2**16,
}
# Each is several times that of any published model.
_MOST_EMBEDDING_FEATURES = 2**16
_MOST_FEATURES = 2**21
_MOST_POSITIONS = 2**24
_MOST_BUFFER_BYTES = 2**30
# Packed codes look like fewer values. Below this, the loader's error names the very tensor.
_MOST_VALUES_PER_STORED = 32
_ADVICE = "Correct the file or download it again."


def check_counts(fields: Fields) -> None:
    """Raise `ModelError` for too many layers or the like, at any depth of the config."""
    for key, value in fields.raw.items():
        if isinstance(value, dict):
            check_counts(fields.section(key))
        for pattern, most in _MOST_OF.items():
            if isinstance(value, int) and value > most and re.fullmatch(pattern, key):
                raise fields.invalid(key, f"must be at most {most}")


def check_outline(module: Any, max_positions: int, num_stored: int | None) -> None:
    """Raise `ModelError` if a module that has no data yet is too large to be real.

    `num_stored` is the number of values in the checkpoint's files, if they are there.
    """
    if max_positions > _MOST_POSITIONS:
        raise ModelError(f"config.json states a context of {max_positions:,} tokens. {_ADVICE}")
    head = getattr(module.get_output_embeddings(), "weight", None)
    tables = {id(x.weight) for x in module.modules() if hasattr(x, "num_embeddings")}
    for name, tensor in module.named_parameters():
        if id(tensor) in tables:  # A stand-in's rows cost nothing, unless they give the logits.
            has_many_rows = len(tensor) > _MOST_FEATURES and tensor is head
            is_absurd = has_many_rows or tensor.shape[-1] > _MOST_EMBEDDING_FEATURES
        else:
            is_absurd = max(tensor.shape, default=0) > _MOST_FEATURES
        if is_absurd:
            raise _absurd_shape(name, tensor)
    for name, tensor in module.named_buffers():
        if tensor.nbytes > _MOST_BUFFER_BYTES:
            raise _absurd_shape(name, tensor)
    num_values = sum(each.numel() for each in module.parameters())
    if num_stored and num_values > _MOST_VALUES_PER_STORED * num_stored:
        raise ModelError(
            f"config.json describes {num_values:,} values, but the weights hold {num_stored:,}. "
            "Check that they belong to the same model."
        )


def _absurd_shape(name: str, tensor: Any) -> ModelError:
    return ModelError(
        f"config.json gives {name!r} the shape {list(tensor.shape)}, which is too large to be "
        f"real. {_ADVICE}"
    )
