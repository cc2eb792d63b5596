"""From a cache's blocks to entries and back. Entries are short, so that block sizes may differ."""

from __future__ import annotations

import hashlib
import json
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bedplate.builtin.kv_folder.entries import VERSION, decode, encode
from bedplate.builtin.kv_folder.folder import Folder
from bedplate.builtin.kv_folder.options import FolderOptions
from bedplate.plugin import Cache, Config, Logger, SettingsError
from bedplate.plugin.experimental import KvConnector, Prefix

_ENTRY_TOKENS = 16
_CACHE_BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "fp8": 8}

_log = Logger("folder")


class FolderConnector(KvConnector):
    supports_salt = True

    def __init__(self, config: Config, checksum: str) -> None:
        options, settings, place = config.options(FolderOptions), config.settings, config.placement
        assert options.path
        self._role = options.role
        try:
            path = options.path.expanduser().absolute()
            self._folder = Folder(path, options.max_size, is_written=self._role != "consumer")
        except (OSError, ValueError, RuntimeError) as error:
            raise SettingsError(
                f"Cannot keep KV entries in {options.path}: {error}. Choose another folder.path."
            ) from error
        self._tokens = math.gcd(settings.block_size, _ENTRY_TOKENS)
        self._per_block = settings.block_size // self._tokens
        self._identity = {
            "version": VERSION,
            "checkpoint": checksum,
            "dtype": config.dtype,
            "quantization": settings.quantization,
            "cache_bits": _CACHE_BITS[config.kv_cache_dtype],
            "entry_tokens": self._tokens,
            "stage": [place.pipeline_rank, settings.pipeline_parallel_size],
            "share": [place.tensor_rank, settings.tensor_parallel_size],
        }
        self._shapes = {
            f"{layer}.{half}": (self._tokens, *shape)
            for layer, spec in enumerate(config.model.layers)
            for half, shape in zip(("keys", "values"), spec.token_shapes, strict=False)
        }

    def handshake(self) -> Mapping[str, Any]:
        return {"path": str(self._folder.path), "role": self._role, **self._identity}

    def load(self, prefix: Prefix, num_present: int, cache: Cache) -> int:
        if self._role == "producer":
            return 0
        keys, end = self._keys(prefix), num_present
        for block in prefix.blocks[num_present:]:
            if (tensors := self._read_block(self._of_block(keys, end))) is None:
                break
            for layer in cache.paged_layers:
                cache.write_block(
                    layer, block, tensors[f"{layer}.keys"], tensors[f"{layer}.values"]
                )
            end += 1
        return end - num_present

    def save(self, prefix: Prefix, cache: Cache) -> None:
        if self._role == "consumer":
            return
        keys, now_ns = self._keys(prefix), time.time_ns()
        # A prompt's end is of no use without its start, so it is dated earlier, and goes first.
        dates = {key: now_ns - 1000 * index for index, key in enumerate(keys)}
        missing = {key for key in keys if not self._folder.redate(key, dates[key])}
        for index, block in enumerate(prefix.blocks):
            if missing.isdisjoint(own := self._of_block(keys, index)):
                continue
            for key, tensors in zip(own, self._cut_block(cache, block), strict=True):
                if key in missing and not self._folder.write(key, encode(key, tensors), dates[key]):
                    return

    def _keys(self, prefix: Prefix) -> list[str]:
        """Each covers the model, the settings, any salt, and every token up to its entry's end."""
        identity, token_ids = self._identity, prefix.token_ids
        if prefix.salt_digest is not None:
            identity = {**identity, "salt": prefix.salt_digest.hex()}
        digest, keys = hashlib.sha256(json.dumps(identity).encode()), []
        for start in range(0, len(token_ids), self._tokens):
            digest.update(json.dumps(list(token_ids[start : start + self._tokens])).encode())
            keys.append(digest.hexdigest())
        return keys

    def _of_block(self, keys: Sequence[str], index: int) -> Sequence[str]:
        return keys[index * self._per_block : (index + 1) * self._per_block]

    def _cut_block(self, cache: Cache, block: int) -> list[dict[str, Tensor]]:
        halves = (half for layer in cache.paged_layers for half in cache.read_block(layer, block))
        pieces = zip(*(torch.split(half, self._tokens) for half in halves), strict=True)
        return [dict(zip(self._shapes, each, strict=True)) for each in pieces]

    def _read_block(self, keys: Sequence[str]) -> dict[str, Tensor] | None:
        entries = []
        most_bytes = sum(4 * math.prod(shape) + 256 for shape in self._shapes.values()) + 256
        for key in keys:
            if (content := self._folder.read(key, most_bytes)) is None:
                return None
            if (tensors := decode(key, content, self._shapes)) is None:
                _log.warning(
                    f"{self._folder.path_of(key)} is damaged or foreign, so it is not used."
                )
                self._folder.discard(key)
                return None
            entries.append(tensors)
        return {name: torch.cat([entry[name] for entry in entries]) for name in self._shapes}
