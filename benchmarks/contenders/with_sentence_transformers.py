"""sentence-transformers, through `encode`."""

from __future__ import annotations

import time

import sentence_transformers
import torch

from benchmarks.contenders.serving import serve


class Encoder:
    def __init__(self, model: str, threads: int, batch_size: int) -> None:
        torch.set_num_threads(threads)
        self._network = sentence_transformers.SentenceTransformer(model, device="cpu")
        self._batch_size = batch_size

    def embed(self, texts: list[str]) -> tuple[float, list[list[float]]]:
        """Return the seconds that it took, and the vectors."""
        started = time.perf_counter()
        vectors = self._network.encode(texts, batch_size=self._batch_size)
        return time.perf_counter() - started, vectors.tolist()


if __name__ == "__main__":
    serve(Encoder)
