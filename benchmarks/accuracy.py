"""The size and accuracy of each format below 8 bits, beside llama.cpp's calibrated Q4_K_M.

Both engines calibrate on the text that `bedplate save --calibrate` has the model write.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from bedplate import Engine
from bedplate.builtin.commands.calibration import calibration_texts
from benchmarks.contenders.process import ContenderError
from benchmarks.engines import launch_gguf, launch_transformers, llama_cpp_entrant
from benchmarks.models import LARGE, MEDIUM, short_name
from benchmarks.options import common_parser
from benchmarks.peers import llama_cpp
from benchmarks.peers.store import checkpoint
from benchmarks.quality import Judge
from benchmarks.table import markdown_row, markdown_table


def measure(model: str, threads: int, scratch: Path) -> Iterator[tuple[str, int, float]]:
    """Yield each format's name, bytes and KL."""
    judge = Judge(model, launch_transformers(model, threads, "float32"), scratch)
    saved, text = scratch / "saved", scratch / "text.txt"

    def judged(name: str) -> tuple[str, int, float]:
        size = sum(part.stat().st_size for part in saved.glob("*.safetensors"))
        return name, size, judge.divergence(launch_gguf(saved, threads, None))

    with Engine(checkpoint(model), device="cpu", quantization="int6") as engine:
        engine.save_sharded_state(saved)
        yield judged("`int6`")
        engine.load(checkpoint(model), quantization="int4")
        engine.save_sharded_state(saved, overwrite=True)
        yield judged("`int4`")
        started = time.perf_counter()
        texts = calibration_texts(engine, None, None)
        engine.save_sharded_state(saved, overwrite=True, calibration=texts)
        yield judged(f"`int4`, calibrated in {time.perf_counter() - started:.0f} s")
        text.write_text("\n".join(map(engine.detokenize, texts)), encoding="utf-8")

    file = llama_cpp.calibrated_gguf(model, "Q4_K_M", text)
    peer = llama_cpp_entrant(["bf16"], threads)
    launch = peer.launch(model, peer.first_choices)
    launch = replace(launch, keywords={**launch.keywords, "model": str(file)})
    yield "Q4_K_M, with an importance matrix", file.stat().st_size, judge.divergence(launch)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = common_parser(__doc__, has_widths=False)
    parser.set_defaults(models=[MEDIUM, LARGE])
    options = parser.parse_args(arguments)
    print(markdown_table(["Model", "Weights", "MB", "Mean KL"], []), flush=True)
    for model in options.models:
        with TemporaryDirectory() as scratch:
            for name, size, kl in measure(model, options.threads, Path(scratch)):
                cells = short_name(model), name, f"{size / 1e6:,.0f}", f"{kl:.3g}"
                print(markdown_row(cells), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (ContenderError, OSError) as error:
        raise SystemExit(str(error)) from None
