"""transformers. The variant is a dtype."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.contenders.serving import Generate, serve


def load(model: str, variant: str, threads: int) -> Generate:
    torch.set_num_threads(threads)
    network: Any = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, variant))
    network.generation_config.eos_token_id = None

    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        ids = torch.tensor(prompts)
        with torch.inference_mode():
            whole = network.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, do_sample=False
            )
        outputs: list[list[int]] = whole[:, ids.shape[1] :].tolist()
        return outputs

    return generate


if __name__ == "__main__":
    serve(load)
