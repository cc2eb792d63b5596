"""Compiling every bucket before the first request."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from habana_frameworks.torch import hpu
from habana_frameworks.torch.internal.bridge_config import env_setting

from bedplate.plugin import Logger, Progress, Settings, WarmUp
from bedplate_hpu.defragmenter import SWAP_SIZES
from bedplate_hpu.errors import MORE_RESERVE, explaining_memory
from bedplate_hpu.passes import Pass
from bedplate_hpu.runner import BucketRunner


def warm_up(runner: BucketRunner, settings: Settings, progress: Progress) -> WarmUp:
    if settings.enforce_eager:
        return WarmUp(summary="nothing to compile: enforce_eager is on")
    if not settings.warm_up:
        return WarmUp(summary=f"{runner.buckets} to compile")
    started = time.perf_counter()
    tasks = {name: task for name, task in _tasks(runner) if name not in runner.warmed}
    if not tasks:
        return WarmUp(summary=f"{runner.buckets} were warm already")
    with _compile_only():
        for done, (name, task) in enumerate(tasks.items()):
            progress("Compiling", done, len(tasks))
            with explaining_memory(f"compiling {name}", MORE_RESERVE), runner.counting_compiles():
                task()
                hpu.synchronize()
            runner.warmed.add(name)
    progress("Compiling", len(tasks), len(tasks))
    return WarmUp(summary=f"compiled {runner.buckets}", seconds=time.perf_counter() - started)


def _tasks(runner: BucketRunner) -> Iterator[tuple[str, Callable[[], object]]]:
    """The largest come first, so that a lack of memory shows at once."""
    if runner.is_contiguous:
        pad, most_pairs = runner.cache.scratch_block, runner.cache.num_blocks // 2
        for size in reversed(SWAP_SIZES):
            if size // 2 < most_pairs:
                yield f"a swap of {size} blocks", partial(runner.swap, [(pad, pad)] * size)
    shallowest = {bucket.query: bucket for bucket in reversed(runner.buckets.prompts)}
    for prompt in reversed(runner.buckets.prompts):
        yield str(prompt), partial(runner.run_pass, Pass(prompt))
        if prompt == shallowest[prompt.query]:
            # Scoring wants many rows, which changes the head's shape but not the layers'.
            yield f"scoring in {prompt}", partial(runner.run_pass, Pass(prompt), is_scoring=True)
    for decode in reversed(runner.buckets.decodes):
        yield str(decode), partial(runner.run_pass, Pass(decode))
    for num_rows in runner.sampled_sizes:
        yield f"the sampler of {num_rows} rows", partial(runner.run_sampler, num_rows)


@contextmanager
def _compile_only() -> Iterator[None]:
    """Graphs compile but do not run. That saves time, and their outputs are garbage."""
    try:
        setting = env_setting("PT_COMPILE_ONLY_MODE", True)
        setting.__enter__()
    except KeyError:
        Logger("hpu").info("This Gaudi software has no compile-only mode, so graphs also run.")
        yield
        return
    try:
        yield
    finally:
        # Told of an exception, it would stay on, and every later result would be garbage.
        setting.__exit__(None, None, None)
