"""Checks an installed `bedplate-cpu`: a real model answers with each level of kernels.

cibuildwheel runs this on every wheel. It downloads SmolLM2-135M-Instruct.
"""

from pathlib import Path

import torch  # noqa: F401 (before the kernels, as in the plugin)

from bedplate import Engine, SamplingParams
from bedplate_cpu import _native

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


def check_one_openmp() -> None:
    """With a copy of its own, the wheel's threads would compete with torch's for the cores."""
    mapped = Path("/proc/self/maps").read_text().splitlines()
    runtimes = sorted({line.split(maxsplit=5)[-1] for line in mapped if "libgomp" in line})
    if len(runtimes) != 1:
        raise SystemExit(f"The kernels must share torch's OpenMP runtime. Loaded: {runtimes}")


def check_answer(level: str) -> None:
    with Engine(MODEL, options={"cpu.kernels": level}, max_model_len=256) as engine:
        params = SamplingParams(max_tokens=8, temperature=0)
        [answer] = engine.chat([{"role": "user", "content": QUESTION}], params)
    print(f"{level}: {answer.content}", flush=True)
    if "Paris" not in answer.content:
        raise SystemExit(f"With cpu.kernels={level}, the answer to {QUESTION!r} is wrong.")


def main() -> None:
    check_one_openmp()
    for level in _native.supported_levels():
        check_answer(level)


if __name__ == "__main__":
    main()
