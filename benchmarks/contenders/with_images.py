"""Bedplate or transformers, timed from an image's file to the last token of an answer."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

import bedplate
from benchmarks.contenders.serving import serve
from benchmarks.contenders.with_transformers import Stopwatch


def _asking(image: object, question: str) -> list[dict[str, Any]]:
    parts = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


class Seeing:
    def __init__(self, model: str, threads: int, engine: str) -> None:
        """`engine` is "bedplate", or the dtype that transformers runs in."""
        if engine == "bedplate":
            self._engine = bedplate.Engine(model, device="cpu", options={"cpu.threads": threads})
            self._answer = self._with_bedplate
            return
        torch.set_num_threads(threads)
        self._processor: Any = transformers.AutoProcessor.from_pretrained(model)
        self._network: Any = transformers.AutoModelForImageTextToText.from_pretrained(
            model, dtype=getattr(torch, engine)
        )
        self._network.generation_config.eos_token_id = None
        self._answer = self._with_transformers

    def ask(self, path: str, question: str, new_tokens: int) -> tuple[float, float]:
        """Return the seconds to the first token, and from it to the last."""
        started = time.perf_counter()
        times = self._answer(Path(path), question, new_tokens)
        return times[0] - started, times[-1] - times[0]

    def _with_bedplate(self, path: Path, question: str, new_tokens: int) -> list[float]:
        prompt = self._engine.chat_prompt(_asking(path.read_bytes(), question))
        params = bedplate.SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
        with self._engine.stream(prompt, params) as stream:
            return [time.perf_counter() for _ in stream]

    def _with_transformers(self, path: Path, question: str, new_tokens: int) -> list[float]:
        stopwatch = Stopwatch()
        with Image.open(path) as image, torch.inference_mode():
            inputs = self._processor.apply_chat_template(
                _asking(image, question),
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
            self._network.generate(
                **inputs, max_new_tokens=new_tokens, do_sample=False, streamer=stopwatch
            )
        return stopwatch.times[1:]


if __name__ == "__main__":
    serve(Seeing)
