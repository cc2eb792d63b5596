"""transformers, through `generate`."""

from __future__ import annotations

import time
from typing import Any

import torch
import transformers
from numpy.typing import ArrayLike

from benchmarks.contenders.serving import Contender, Generated, serve


class Stopwatch:
    """A streamer. It is handed the prompt, and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, token_ids: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Transformers(Contender):
    def __init__(self, model: str, threads: int, dtype: str, gguf_file: str | None = None) -> None:
        """With `gguf_file`, the config and the dequantised weights come from that file."""
        torch.set_num_threads(threads)
        # It is the reference, and the first such call can be imprecise if threads share it.
        torch.ones(1).cos()
        self._network: Any = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=getattr(torch, dtype), gguf_file=gguf_file
        )
        self._network.generation_config.eos_token_id = None

    def version(self) -> str:
        return f"{transformers.__version__} on torch {torch.__version__}"

    def generate(self, prompts: list[list[int]], new_tokens: int) -> Generated:
        ids, stopwatch = torch.tensor(prompts), Stopwatch()
        with torch.inference_mode():
            whole = self._network.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=new_tokens,
                do_sample=False,
                streamer=stopwatch,
            )
        return Generated(whole[:, ids.shape[1] :].tolist(), stopwatch.times[1])

    def logits(self, token_ids: list[int]) -> ArrayLike:
        with torch.inference_mode():
            logits: torch.Tensor = self._network(torch.tensor([token_ids]), use_cache=False).logits
        return logits[0].float().numpy()


if __name__ == "__main__":
    serve(Transformers)
