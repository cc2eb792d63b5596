"""Teams of up to 64 threads, which may be far more than there are cores."""

import pytest
import torch

from bedplate import Engine, SamplingParams
from support.checkpoints import make_checkpoint
from support.marks import slow

TOKENS = [(37 * i + i * i) % 300 for i in range(70)]
PARAMS = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, logprobs=1)


def results(folder, threads, **settings):
    with Engine(folder, device="cpu", options={"cpu.threads": threads}, **settings) as engine:
        return engine.logits(TOKENS), engine.generate([TOKENS[:9]], PARAMS)[0].logprobs


@pytest.mark.parametrize("counts", [(9, 64), slow(range(2, 65, 3))], ids=["some", "most"])
@pytest.mark.parametrize(
    ("family", "quantization"),
    [("llama", "int4"), ("qwen3_5_moe_text", "int8"), ("gpt_oss", None)],
)
def test_any_number_of_threads_gives_the_bits_of_one(tmp_path, family, quantization, counts):
    folder = make_checkpoint(tmp_path, family, dtype="bfloat16")
    logits, scores = results(folder, 1, quantization=quantization)
    for threads in counts:
        other_logits, other_scores = results(folder, threads, quantization=quantization)
        assert torch.equal(other_logits, logits), threads
        assert other_scores == scores, threads
