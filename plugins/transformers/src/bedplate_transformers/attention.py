"""Takes over a model's attention and its masks, through transformers' interfaces for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from bedplate.plugin import AttentionSpec

IMPLEMENTATION = "bedplate"

_UNDERSTOOD_TENSORS = ("s_aux", "position_ids", "logits_to_keep")


class NotPlainError(Exception):
    """The paged cache cannot serve this model. The message says why."""


@dataclass(frozen=True, eq=False)
class MaskRule:
    """What a model gets in place of a mask. One that computes with its mask fails on this."""

    allows: Callable[..., Tensor]
    """Takes the indices of the sequence, the head, the query and the key."""
    window: int | None
    verified: set[int] = field(default_factory=set)
    """The contexts over which the rule is known to be plain."""

    def plain_window(self, max_positions: int) -> int | None:
        """Return the window, having tried the rule at distances that no short text reaches."""
        window = self.window if self.window and self.window < max_positions else None
        if max_positions not in self.verified:
            zero, keys = torch.tensor(0), torch.arange(max_positions)
            last = max_positions - 1
            for query in {0, min(window or 1, last), last // 3, last // 2, last}:
                plain = (keys <= query) & (keys > query - (window or max_positions))
                if not torch.equal(self.allows(zero, zero, torch.tensor(query), keys), plain):
                    raise NotPlainError("its mask is neither causal nor a sliding window")
            self.verified.add(max_positions)
        return window


@dataclass(frozen=True)
class AttentionCall:
    """What a model asks of attention. The tensors are `[1, heads, tokens, size]`."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: object
    keywords: Mapping[str, Any]

    @property
    def sinks(self) -> Tensor | None:
        return self.keywords.get("s_aux")

    def describe(self, num_tokens: int, max_positions: int) -> AttentionSpec:
        """Return the spec of this attention, or raise `NotPlainError`."""
        if not isinstance(self.mask, MaskRule):
            raise NotPlainError("it makes its own mask")
        if any((len(x), x.shape[2]) != (1, num_tokens) for x in (self.query, self.key, self.value)):
            raise NotPlainError("it does not have one key for each token")
        for name, value in self.keywords.items():
            is_simple = value is None or isinstance(value, int | float | str)
            if not is_simple and name not in _UNDERSTOOD_TENSORS:
                raise NotPlainError(f"its attention takes `{name}`")
        (_, heads, _, size), kv_heads = self.query.shape, self.key.shape[1]
        if heads % kv_heads or self.value.shape[1] != kv_heads:
            raise NotPlainError("its heads do not share keys and values evenly")
        scale = self.keywords.get("scaling")
        return AttentionSpec(
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_size=max(size, self.value.shape[3]),
            scale=size**-0.5 if scale is None else scale,
            sliding_window=self.mask.plain_window(max_positions),
            soft_cap=self.keywords.get("softcap"),
            has_sinks=self.sinks is not None,
        )


_attend: ContextVar[Callable[[AttentionCall], Tensor]] = ContextVar("attend")


@contextmanager
def attending_with(attend: Callable[[AttentionCall], Tensor]) -> Iterator[None]:
    """Send each call of attention to `attend`, which returns `[1, tokens, heads, size]`."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **keywords: Any
) -> tuple[Tensor, None]:
    return _attend.get()(AttentionCall(query, key, value, attention_mask, keywords)), None


def _mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> MaskRule:
    return MaskRule(mask_function, local_size)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
