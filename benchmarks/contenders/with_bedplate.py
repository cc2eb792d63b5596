"""Bedplate. The variant is a value of `cpu.kernels`."""

from __future__ import annotations

from bedplate import Engine, SamplingParams
from benchmarks.contenders.serving import Generate, serve


def load(model: str, variant: str, threads: int) -> Generate:
    options = {"cpu.threads": threads, "cpu.kernels": variant}
    engine = Engine(model, device="cpu", enable_prefix_caching=False, options=options)

    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        params = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
        return [list(output.token_ids) for output in engine.generate(prompts, params)]

    return generate


if __name__ == "__main__":
    serve(load)
