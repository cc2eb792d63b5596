"""Two ranks compute what one does. Each is a process, so this one must not hold the device."""

from __future__ import annotations

from collections.abc import Generator
from random import Random

from bedplate import SamplingParams
from bedplate.plugin import (
    CacheCost,
    Config,
    Device,
    DeviceError,
    Manifest,
    MemoryLimit,
    Placement,
    UnsupportedError,
    hookimpl,
)
from bedplate_testing.kit.checkpoints import PLAIN, QWEN2
from bedplate_testing.kit.checks.generation import require_reference_logprobs
from bedplate_testing.kit.lab import Lab, tight_cache
from bedplate_testing.kit.script import random_tokens
from bedplate_testing.kit.tolerance import tolerance_for

_PARAMS = SamplingParams(max_tokens=4, ignore_eos=True, seed=0, logprobs=128)
_ONE_CARD = "there is no second device"
_WAYS = {"tensor-parallel": "tensor_parallel_size", "pipeline-parallel": "pipeline_parallel_size"}


class _SecondDevice:
    """Tells a machine with one card from a fault, and keeps each rank's cache small."""

    manifest = Manifest(contract=1, name="conformance-kit")

    @hookimpl(wrapper=True)
    def bedplate_init_device(self, placement: Placement) -> Generator[None, Device, Device]:
        try:
            return (yield)
        except DeviceError as error:
            if placement.local_rank:
                raise UnsupportedError(f"{_ONE_CARD}. {error}") from error
            raise

    @hookimpl
    def bedplate_limit_memory(self, config: Config, cost: CacheCost) -> MemoryLimit:
        return MemoryLimit(cache_bytes=tight_cache(config, cost), reason="a check's size")


def check_ranks(lab: Lab) -> None:
    lab.stop()
    passed, untried = [], []
    for feature, setting in _WAYS.items():
        if feature not in lab.features:
            untried.append(f"{feature} is not declared")
            continue
        try:
            _compare(lab, setting)
            passed.append(f"{setting}=2")
        except UnsupportedError as refusal:
            # The default features promise nothing here, but a runtime's own list does.
            if "ops" not in lab.features and _ONE_CARD not in str(refusal):
                raise
            untried.append(f"{setting}=2 is refused: {refusal}")
    lab.notes += [*passed, *(f"Not tried: {why}" for why in untried)]


def _compare(lab: Lab, setting: str) -> None:
    # Each rank would round its own share, which gives weights that no oracle has.
    settings = {setting: 2, "executor": "mp", "warm_up": False, "quantization": None}
    has_biases = {"qkv-bias", "tied-embeddings"} <= lab.features
    model = QWEN2 if has_biases else PLAIN
    with lab.make_engine(model, _SecondDevice(), settings) as engine:
        config, random = engine.plan.config, Random(0)
        prompts = [random_tokens(random, config, n) for n in (3, config.max_model_len * 2 // 3)]
        outputs = engine.generate(prompts, _PARAMS)
    for output in outputs:
        expected = f"With {setting}=2, the logits of {model} match the reference"
        bound = tolerance_for(config).logits
        require_reference_logprobs(lab.oracle(model), output, bound, expected)
