"""ik_llama.cpp, through `peers/ik_binding.cpp`."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from ctypes import POINTER, c_float, c_void_p

import numpy as np
from numpy.typing import NDArray

from benchmarks.contenders.batched import BatchedContender, Row
from benchmarks.contenders.serving import serve


class IkLlama(BatchedContender):
    def __init__(self, binding: str, model: str, threads: int, cache: str) -> None:
        self._library = library = ctypes.CDLL(binding)
        library.load_model.restype = library.new_context.restype = c_void_p
        library.decode.restype = POINTER(c_float)
        self._model = c_void_p(library.load_model(os.fsencode(model)))
        if not self._model:
            raise SystemExit(f"ik_llama.cpp cannot load {model}.")
        self._vocab_size = library.vocab_size(self._model)
        self._threads, self._cache = threads, cache
        self._context = c_void_p()

    def version(self) -> str:
        return "from source"

    def replace_context(self, sequences: int, tokens: int) -> None:
        if self._context:
            self._library.free_context(self._context)
        sizes = self._threads, sequences, tokens
        self._context = c_void_p(
            self._library.new_context(self._model, *sizes, self._cache.encode())
        )
        if not self._context:
            raise SystemExit(f"ik_llama.cpp refuses a cache of {self._cache}.")

    def clear_cache(self) -> None:
        self._library.clear_cache(self._context)

    def decode(self, rows: Sequence[Row]) -> NDArray[np.float32]:
        table = np.array(rows, dtype=np.intc)
        if not (logits := self._library.decode(self._context, table.ctypes, len(rows))):
            raise SystemExit("llama_decode failed.")
        shape = sum(row.wants_logits for row in rows), self._vocab_size
        return np.ctypeslib.as_array(logits, shape)


if __name__ == "__main__":
    serve(IkLlama)
