"""The slow ways: a pass of the module for each sequence, with transformers' cache or with none."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bedplate.plugin import Step
from bedplate_transformers.blueprint import Blueprint
from bedplate_transformers.network import Network

_STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")
"""What models call their state, both as an argument and in their output."""


@dataclass
class _Sequence:
    token_ids: list[int] = field(default_factory=list)
    state: dict[str, Any] = field(default_factory=dict)
    """The argument that resumes the forward pass. Empty before the first."""


class Sequences:
    """The sequences that are running, each with its tokens and transformers' state."""

    def __init__(self, network: Network, blueprint: Blueprint, vocab_size: int) -> None:
        self._network, self._blueprint, self._vocab_size = network, blueprint, vocab_size
        self._running: dict[int, _Sequence] = {}

    def run(self, step: Step) -> Tensor:
        """Return the logits of `step.rows`."""
        for ended in step.ended_ids:
            self._running.pop(ended, None)
        logits = [torch.empty(0, self._vocab_size, device=self._network.backend.device)]
        end = 0
        for index, count in enumerate(step.query_lens):
            start, end = end, end + count
            sequence = self._find(step, index)
            sequence.token_ids += step.token_ids[start:end]
            rows = step.rows[bisect_left(step.rows, start) : bisect_left(step.rows, end)]
            if rows:
                last_rows = self._advance(sequence, count, end - rows[0])
                logits.append(last_rows[[row - rows[0] for row in rows]])
            elif self._blueprint.resumes_chunks:
                self._advance(sequence, count, 1)
            else:
                sequence.state = {}  # Its next chunk starts again from the first token.
        return torch.cat(logits)

    def _find(self, step: Step, index: int) -> _Sequence:
        if step.kind != "real" or (sequence_id := step.sequence_ids[index]) < 0:
            return _Sequence()
        if not step.cached_lens[index]:
            self._running[sequence_id] = _Sequence()
        sequence = self._running[sequence_id]
        assert len(sequence.token_ids) == step.cached_lens[index]
        return sequence

    def _advance(self, sequence: _Sequence, num_new: int, num_rows: int) -> Tensor:
        """Take in the sequence's newest tokens, and return the logits of its last rows."""
        network, blueprint, token_ids = self._network, self._blueprint, sequence.token_ids
        if blueprint.way == "recomputed":
            return network.run_sequence(token_ids, num_rows, use_cache=False)[0]

        resumes = sequence.state and (num_new == 1 or blueprint.resumes_chunks)
        start = len(token_ids) - num_new if resumes else 0
        keywords = dict(sequence.state) if resumes else {}
        if blueprint.takes_positions:
            positions = torch.arange(start, len(token_ids), device=network.backend.device)
            keywords["position_ids"] = positions[None]
        logits, output = network.run_sequence(
            token_ids[start:], num_rows, use_cache=True, **keywords
        )
        name = next((name for name in _STATE_NAMES if name in output), None)
        if name is None:
            raise RuntimeError("it returns no cache")
        sequence.state = {name: output[name]}
        return logits
