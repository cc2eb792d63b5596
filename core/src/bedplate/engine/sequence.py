"""A run of tokens, and how much of it is in the cache."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any


class SequenceState:
    """All that the scheduler knows of a sequence. Its owner appends each generated token."""

    def __init__(
        self,
        prompt: Sequence[int],
        *,
        max_len: int,
        wants_every_row: bool,
        cache_salt: str | None = None,
        group: object = None,
    ) -> None:
        self.token_ids = list(prompt)
        self.salt_digest = None if cache_salt is None else _digest_salt(cache_salt)
        """Only sequences with the same salt share cached blocks. The salt itself is not kept."""
        self.group = object() if group is None else group
        """One object for all the sequences of one call, compared by identity."""
        self.max_len = max_len
        """It never has more tokens in the cache."""
        self.next_row = 0 if wants_every_row else len(prompt) - 1
        """The first position whose logits are still owed. Preemption does not move it back."""
        self.num_computed = 0
        self.num_reused: int | None = None
        """Tokens that the prefix cache supplied when it first ran."""
        self.blocks: list[int] = []
        self.state_slot = 0
        """Its own while it has blocks. Without recurrent state, 0 is the scratch slot."""
        self.draft: Sequence[int] = ()
        """Guesses that follow `token_ids` in the present step. They are never hashed."""
        self.awaited: Sequence[Future[Any]] = ()
        """Work that its next token needs. While there is any, it is in no step."""
        self.in_flight: object = None
        """Its chunk in a step that has not finished. Until that has, it is in no other."""
        self._hashes: list[bytes] = []

    @property
    def num_uncomputed(self) -> int:
        """How many of its tokens are not in the cache: one, while it decodes."""
        return len(self.token_ids) - self.num_computed

    def prefix_hashes(self, block_size: int) -> list[bytes]:
        """Return, for each full block, a hash of the salt and every token up to its end."""
        hashes = self._hashes
        for index in range(len(hashes), len(self.token_ids) // block_size):
            tokens = array("q", self.token_ids[index * block_size : (index + 1) * block_size])
            # Cryptographic, since a collision would serve one user another's context.
            digest = hashlib.sha256(hashes[-1] if hashes else self.salt_digest or b"")
            digest.update(tokens)
            hashes.append(digest.digest())
        return hashes


def _digest_salt(salt: str) -> bytes:
    # Not the blocks' hash function, or a salt that spells a block's tokens would stand for it.
    return hashlib.sha3_256(salt.encode(errors="surrogatepass")).digest()
