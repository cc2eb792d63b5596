"""llama.cpp, through its C API: the binding's own `Llama` class cannot batch sequences."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from benchmarks.contenders.serving import Contender, Generated, serve

_CONTEXT_MULTIPLE = 256  # llama.cpp rounds each sequence's share of the cache to this


class Row(NamedTuple):
    token_id: int
    position: int
    sequence: int
    wants_logits: bool


class LlamaCpp(Contender):
    def __init__(
        self, model: str, threads: int, flash_attention: bool, ubatch: int, unified_cache: bool
    ) -> None:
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
        params.n_ubatch = ubatch
        params.kv_unified = unified_cache
        self._shape = (0, 0)
        self._context: Any = None
        self._batch: Any = None

    def version(self) -> str:
        return f"from llama-cpp-python {llama_cpp.__version__}"

    def time(self, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
        self._make_room(len(prompts), max(map(len, prompts)) + new_tokens)
        return super().time(prompts, new_tokens)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> Generated:
        rows = [
            Row(token_id, position, sequence, position == len(prompt) - 1)
            for sequence, prompt in enumerate(prompts)
            for position, token_id in enumerate(prompt)
        ]
        # numpy's argmax reads the logits in place, and is quicker than llama.cpp's greedy sampler.
        steps = [self._decode(rows).argmax(axis=1).tolist()]
        first_token_at = time.perf_counter()
        for step in range(new_tokens - 1):
            rows = [
                Row(token_id, len(prompts[sequence]) + step, sequence, True)
                for sequence, token_id in enumerate(steps[-1])
            ]
            steps.append(self._decode(rows).argmax(axis=1).tolist())
        return Generated([list(tokens) for tokens in zip(*steps, strict=True)], first_token_at)

    def logits(self, token_ids: list[int]) -> ArrayLike:
        self._make_room(1, len(token_ids))
        return self._decode([Row(token, at, 0, True) for at, token in enumerate(token_ids)])

    def _make_room(self, sequences: int, tokens_each: int) -> None:
        """Leave an empty context that just fits, as a user would size it. This is not timed."""
        shape = sequences, -(-tokens_each // _CONTEXT_MULTIPLE) * _CONTEXT_MULTIPLE
        if shape != self._shape:
            if self._context:
                llama_cpp.llama_free(self._context)
                llama_cpp.llama_batch_free(self._batch)
            self._params.n_seq_max = sequences
            self._params.n_ctx = self._params.n_batch = shape[0] * shape[1]
            self._context = llama_cpp.llama_init_from_model(self._model, self._params)
            self._batch = llama_cpp.llama_batch_init(self._params.n_batch, 0, 1)
            self._shape = shape
            # A new context's first call pays for touching its buffers.
            self._decode([Row(0, at, 0, at == 0) for at in range(_CONTEXT_MULTIPLE // 8)])
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def _decode(self, rows: Sequence[Row]) -> NDArray[np.float32]:
        """Return a view of the logits of the rows that want them."""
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
