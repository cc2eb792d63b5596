"""What the survey learns of an architecture, as plain data that needs no torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from bedplate.plugin import AttentionSpec, ModelSpec, WeightRole
from bedplate_transformers.program import Program

Way: TypeAlias = Literal["traced", "paged", "stateful", "recomputed"]
WAYS: Mapping[Way, str] = {
    "traced": "its forward pass is translated to the device's ops",
    "paged": "its own code runs, on the device's matrix products, attention and cache",
    "stateful": "its own code runs, with transformers' cache for each sequence",
    "recomputed": "its own code runs, on the whole text for every token",
}
"""What each way to run a model is, from the fastest to the slowest."""

Role: TypeAlias = WeightRole | Literal["members"]
"""A stack of `members` is loaded as a linear weight for each of its matrices."""


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """How to build one architecture, and which way to run it."""

    config_json: str
    way: Way
    why_not_faster: str = ""
    roles: Mapping[str, Role] = field(default_factory=dict, hash=False)
    """By the names of the module's tensors. Those left out are plain tensors."""
    layers: tuple[AttentionSpec, ...] = ()
    """One for each call of attention in a pass, if the cache is paged."""
    program: Program | None = field(default=None, hash=False)
    resumes_chunks: bool = False
    """Whether transformers' cache takes several tokens at once, after its first ones."""
    takes_positions: bool = False
    """Whether a pass with transformers' cache is to be given its tokens' positions."""


@dataclass(frozen=True, kw_only=True)
class FallbackSpec(ModelSpec):
    """The spec of a model that transformers defines."""

    blueprint: Blueprint = field(repr=False)
    stored: tuple[tuple[str, tuple[int, ...]], ...] | None = field(default=None, repr=False)
    """The name and shape of each tensor in the files. None for a checkpoint that Bedplate saved."""
    has_plain_weights: bool = False
    """Whether the files are known to hold nothing quantised."""
    keeps_sequences: bool = field(default=False, metadata={"feature": "sequence-ids"})
    """Whether the model's runner holds the state of each sequence."""
