"""Carrying cached prompts from one engine to another."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from bedplate.plugin.cache import Cache

_ResultT = TypeVar("_ResultT")
Transfer: TypeAlias = Generator[Future[Any] | None, None, _ResultT]
"""A `load` or `save` that is a generator, so that other requests' steps run wherever it yields.

It yields a future to be resumed once that is done, or None between two pieces of work. It runs on
the worker's thread, and no other may touch the cache. If it is no longer wanted, it is closed.
"""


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
    timeout_s: float = 30
    """How long a `Transfer` may wait for one future, before it is closed and counts as failed."""

    def handshake(self) -> Mapping[str, Any] | None:
        """Return plain data that a peer needs to reach this rank. It goes into `Plan`."""
        return None

    @abstractmethod
    def load(self, prefix: Prefix, num_present: int, cache: Cache) -> int | Transfer[int]:
        """Fill the blocks after the first `num_present`, in order, and return how many it could."""

    @abstractmethod
    def save(self, prefix: Prefix, cache: Cache) -> Transfer[None] | None:
        """Offer these blocks to other engines. They may be overwritten once it has ended."""

    def close(self) -> None:
        """Free the connector's resources. No call follows."""
