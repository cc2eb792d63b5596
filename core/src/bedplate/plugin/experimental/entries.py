"""Parts for writing a KV connector: naming a prompt's entries, and filling blocks from them."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from bedplate.plugin.cache import Cache
from bedplate.plugin.config import Config
from bedplate.plugin.experimental.connector import Prefix, Transfer

if TYPE_CHECKING:
    from torch import Tensor

_CACHE_BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int16": 16, "int8": 8, "fp8": 8}
_BATCH_BYTES = 4 << 20


class KvEntries:
    """Names and shapes one rank's entries, each of which has the keys and values of a few tokens.

    Two engines give an entry the same key only if either can use the other's.
    """

    def __init__(self, config: Config, checksum: str, *, version: int, entry_tokens: int) -> None:
        settings, place = config.settings, config.placement
        self._tokens = entry_tokens
        self.identity: dict[str, Any] = {
            "version": version,
            "checkpoint": checksum,
            "dtype": config.dtype,
            "quantization": settings.quantization,
            "cache_bits": _CACHE_BITS[config.kv_cache_dtype],
            "entry_tokens": entry_tokens,
            "stage": [place.pipeline_rank, settings.pipeline_parallel_size],
            "share": [place.tensor_rank, settings.tensor_parallel_size],
        }
        """What engines must have in common, as plain data."""
        self.shapes = {
            f"{layer}.{half}": (entry_tokens, *shape)
            for layer, spec in enumerate(config.model.layers)
            for half, shape in zip(("keys", "values"), spec.token_shapes, strict=False)
        }
        """An entry's tensors by name, in the order in which `Cache.read_block` gives them."""
        per_token = sum(math.prod(shape[1:]) for shape in self.shapes.values())
        self.batch_blocks = max(1, _BATCH_BYTES // max(1, 4 * per_token * settings.block_size))
        """How many blocks to move at a time, so that a transfer needs only a few MiB."""

    def keys(self, prefix: Prefix) -> list[str]:
        """Return each entry's key: a hash of the identity, the salt and all tokens so far."""
        identity, token_ids = self.identity, prefix.token_ids
        if prefix.salt_digest is not None:
            identity = {**identity, "salt": prefix.salt_digest.hex()}
        digest, keys = hashlib.sha256(json.dumps(identity).encode()), []
        for start in range(0, len(token_ids), self._tokens):
            digest.update(json.dumps(list(token_ids[start : start + self._tokens])).encode())
            keys.append(digest.hexdigest())
        return keys

    def fill(
        self,
        prefix: Prefix,
        num_present: int,
        cache: Cache,
        fetch: Callable[[range], Future[list[Mapping[str, Tensor]]]],
    ) -> Transfer[int]:
        """Do a `KvConnector.load`, fetching each batch of blocks while the last is being copied.

        `fetch` starts to get the blocks at these indices, or the first few. No blocks is the end.
        """
        indices, end = range(len(prefix.blocks)), num_present
        future = fetch(indices[end:][: self.batch_blocks])
        try:
            while end < len(indices):
                yield future
                if not (batch := future.result()):
                    break
                if following := indices[end + len(batch) :][: self.batch_blocks]:
                    future = fetch(following)
                for block, tensors in zip(prefix.blocks[end:], batch, strict=False):
                    for n in cache.paged_layers:
                        cache.write_block(n, block, tensors[f"{n}.keys"], tensors[f"{n}.values"])
                    end += 1
                    yield None
        finally:
            future.cancel()
        return end - num_present
