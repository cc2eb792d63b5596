"""OpenVINO GenAI, through `LLMPipeline`."""

from __future__ import annotations

import time
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai
from numpy.typing import ArrayLike

from benchmarks.contenders.serving import Contender, Generated, serve


class OpenVino(Contender):
    def __init__(
        self, model: str, threads: int, step_tokens: int | None, **properties: str | None
    ) -> None:
        """`step_tokens` bounds a step of continuous batching; None takes the stateful pipeline.

        `properties` are those of OpenVINO's CPU device, where None leaves the default.
        """
        self._folder = Path(model)
        self._step_tokens = step_tokens
        chosen = {name.upper(): value for name, value in properties.items() if value is not None}
        self._properties = {"INFERENCE_NUM_THREADS": threads, **chosen}

    def version(self) -> str:
        return str(openvino_genai.__version__).partition("-")[0]

    def time(self, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
        assert self._pipeline  # It is compiled before the clock starts.
        return super().time(prompts, new_tokens)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> Generated:
        ids = np.array(prompts, dtype=np.int64)
        inputs = openvino_genai.TokenizedInputs(*map(openvino.Tensor, (ids, np.ones_like(ids))))
        config = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        started = time.perf_counter()
        result = self._pipeline.generate(inputs, config)
        return Generated(result.tokens, started + result.perf_metrics.get_ttft().mean / 1000)

    def logits(self, token_ids: list[int]) -> ArrayLike:
        # The pipeline keeps its logits to itself, so the same network is run directly.
        path = self._folder / "openvino_model.xml"
        network = openvino.Core().compile_model(path, "CPU", self._properties)
        ids = np.array([token_ids], dtype=np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(ids.size, dtype=np.int64)[None],
            "beam_idx": np.zeros(1, dtype=np.int32),
        }
        return np.asarray(network.create_infer_request().infer(inputs)["logits"][0])

    @cached_property
    def _pipeline(self) -> Any:
        if self._step_tokens is None:
            kind: dict[str, Any] = {"ATTENTION_BACKEND": "SDPA"}
        else:
            scheduler = openvino_genai.SchedulerConfig()
            scheduler.enable_prefix_caching = False
            scheduler.max_num_batched_tokens = self._step_tokens
            scheduler.cache_size = 2  # GB. Left to itself, the cache grows while it is timed.
            kind = {"scheduler_config": scheduler}
        return openvino_genai.LLMPipeline(self._folder, "CPU", **self._properties, **kind)


if __name__ == "__main__":
    serve(OpenVino)
