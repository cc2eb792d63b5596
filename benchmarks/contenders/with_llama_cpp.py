"""llama.cpp, through its C API: the binding's own `Llama` class cannot batch sequences."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from benchmarks.contenders.batched import BatchedContender, Row
from benchmarks.contenders.serving import serve


class LlamaCpp(BatchedContender):
    def __init__(self, model: str, threads: int, flash_attention: bool, cache: str = "f16") -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        self._model = llama_cpp.llama_model_load_from_file(os.fsencode(model), defaults)
        if not self._model:
            raise SystemExit(f"llama.cpp cannot load {model}.")
        vocabulary = llama_cpp.llama_model_get_vocab(self._model)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(vocabulary)
        self._params = params = llama_cpp.llama_context_default_params()
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = int(flash_attention)
        params.type_k = params.type_v = getattr(llama_cpp, f"GGML_TYPE_{cache.upper()}")
        self._context: Any = None
        self._batch: Any = None

    def version(self) -> str:
        return f"from llama-cpp-python {llama_cpp.__version__}"

    def replace_context(self, sequences: int, tokens: int) -> None:
        if self._context:
            llama_cpp.llama_free(self._context)
            llama_cpp.llama_batch_free(self._batch)
        self._params.n_seq_max = sequences
        self._params.n_ctx = self._params.n_batch = tokens
        self._context = llama_cpp.llama_init_from_model(self._model, self._params)
        if not self._context:
            raise SystemExit("llama.cpp refuses these settings.")
        self._batch = llama_cpp.llama_batch_init(tokens, 0, 1)

    def clear_cache(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def decode(self, rows: Sequence[Row]) -> NDArray[np.float32]:
        batch = self._batch
        batch.n_tokens = len(rows)
        tokens, positions, wanted = batch.token, batch.pos, batch.logits
        sequences, sequence_counts = batch.seq_id, batch.n_seq_id
        for index, row in enumerate(rows):
            tokens[index], positions[index], sequences[index][0], wanted[index] = row
            sequence_counts[index] = 1
        if status := llama_cpp.llama_decode(self._context, batch):
            raise SystemExit(f"llama_decode failed with status {status}.")
        shape = sum(row.wants_logits for row in rows), self._vocab_size
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)


if __name__ == "__main__":
    serve(LlamaCpp)
