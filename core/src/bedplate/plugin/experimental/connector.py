"""Carrying cached prompts from one engine to another."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bedplate.plugin.cache import Cache


@dataclass(frozen=True, kw_only=True)
class Prefix:
    """The start of a prompt, in whole blocks."""

    token_ids: Sequence[int]
    blocks: Sequence[int]
    """The cache blocks that hold these tokens, or that `load` is to fill."""
    salt_digest: bytes | None = None
    """A hash of the request's `cache_salt`, if it has one. Prefixes match only if this does."""


class KvConnector(ABC):
    """Loads and saves the cached prompts of one rank. The worker calls it between steps.

    An exception in `load` or `save` costs a warning, and the prompt is computed as usual.
    """

    supports_salt: bool = False
    """Whether it keys its entries by `Prefix.salt_digest` too. If not, it gets no salted prefix."""

    def handshake(self) -> Mapping[str, Any] | None:
        """Return plain data that a peer needs to reach this rank. It goes into `Plan`."""
        return None

    @abstractmethod
    def load(self, prefix: Prefix, num_present: int, cache: Cache) -> int:
        """Fill the blocks after the first `num_present`, in order, and return how many it could."""

    @abstractmethod
    def save(self, prefix: Prefix, cache: Cache) -> None:
        """Offer these blocks to other engines. They may be overwritten once it returns."""

    def close(self) -> None:
        """Free the connector's resources. No call follows."""
