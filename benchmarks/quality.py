"""How far an engine's predictions are from those of transformers in float32."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.contenders.process import Launch, Process
from benchmarks.models import text_tokens

KL_TOKENS = 2048
_ROWS_AT_ONCE = 32  # A vocabulary's worth of doubles for every token is a lot of memory.


def mean_kl(expected_logits: NDArray[np.float32], actual_logits: NDArray[np.float32]) -> float:
    """Return KL(expected || actual) in nats, averaged over the tokens."""
    if expected_logits.shape != actual_logits.shape:
        raise ValueError(f"Expected logits of {expected_logits.shape}, not {actual_logits.shape}.")
    total = 0.0
    for start in range(0, len(expected_logits), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        expected, actual = _log_softmax(expected_logits[rows]), _log_softmax(actual_logits[rows])
        total += float((np.exp(expected) * (expected - actual)).sum())
    return total / len(expected_logits)


class Judge:
    """Compares engines with a reference on one model. Logits pass through files in `scratch`."""

    def __init__(
        self, model: str, reference: Launch, scratch: Path, num_tokens: int = KL_TOKENS
    ) -> None:
        self._token_ids = text_tokens(model)[:num_tokens]
        self._scratch = scratch
        self._expected = self._logits(reference, "expected.npy")

    def divergence(self, engine: Launch) -> float:
        return mean_kl(self._expected, self._logits(engine, "actual.npy"))

    def _logits(self, engine: Launch, file_name: str) -> NDArray[np.float32]:
        with Process(engine) as process:
            process.call("save_logits", self._token_ids, str(self._scratch / file_name))
        logits: NDArray[np.float32] = np.load(self._scratch / file_name, mmap_mode="r")
        return logits


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64)
    shifted -= shifted.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted
