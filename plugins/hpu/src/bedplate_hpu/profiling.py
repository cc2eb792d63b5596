"""Measuring the memory that passes take."""

from __future__ import annotations

from bedplate.plugin import RunStep
from bedplate_hpu.buckets import Bucket
from bedplate_hpu.device import HpuDevice
from bedplate_hpu.errors import SMALLER_STEPS, explaining_memory
from bedplate_hpu.passes import Pass
from bedplate_hpu.runner import BucketRunner


def measure_activations(
    device: HpuDevice, runner: BucketRunner, run_step: RunStep, most_blocks: int
) -> int:
    """Return the peak bytes of the largest passes. They run op by op, which takes the most."""
    runner.size_buckets(most_blocks)
    prompts, decodes, size = runner.buckets.prompts, runner.buckets.decodes, runner.cache.block_size
    # A step of many sequences is cut into small passes, so the largest step is not enough.
    largest: list[Bucket] = [
        prompts[-1],
        max(prompts, key=lambda bucket: (bucket.blocks, bucket.query)),
        max(prompts, key=lambda bucket: bucket.query * (bucket.blocks * size + bucket.query)),
        *decodes[-1:],
    ]
    used_bytes = device.memory().used_bytes
    device.reset_peak()
    with explaining_memory("in the largest step", SMALLER_STEPS):
        for bucket in {str(bucket): bucket for bucket in largest}.values():
            runner.run_pass(Pass(bucket), is_scoring=True)
        for num_rows in runner.sampled_sizes[:1]:
            runner.run_sampler(num_rows)
        run_step()
    return max(0, device.peak_bytes() - used_bytes)
