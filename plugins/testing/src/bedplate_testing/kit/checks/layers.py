"""The kinds of layer that keep something other than keys and values. Each may be refused."""

from __future__ import annotations

from random import Random

from torch import Tensor

from bedplate.plugin import SequenceShape, Step, format_bytes
from bedplate_testing.kit.checkpoints import (
    BIASED_ENCODER,
    CONVOLVED,
    DELTA,
    ENCODER,
    LATENT,
    MAMBA,
    NEAR_ENCODER,
)
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.playback import require_reference_logits
from bedplate_testing.kit.rig import Rig
from bedplate_testing.kit.script import random_tokens
from bedplate_testing.kit.spy import Parts
from bedplate_testing.kit.tolerance import require_close, to_host, tolerance_for
from bedplate_testing.kit.verdict import CheckError
from bedplate_testing.simulation import active_device

# Three decodes are padded by most runners. Slots 0 and 3 are tried, since strays land at the ends.
_ROUNDS = [
    {"a": 1},
    {"b": 2, "c": 9, "d": 5},
    {"a": 20, "b": 1},
    *[dict.fromkeys(order, 1) for order in ("bcd", "abc", "dab", "acd")],
]
# An allocator may round each tensor up.
_ROUNDING_BYTES = 8 << 10
_ENCODERS = {"encoder-window": NEAR_ENCODER, "relative-bias": BIASED_ENCODER}


def check_state(lab: Lab) -> None:
    for model in (DELTA, MAMBA, CONVOLVED):
        if rig := _start(lab, model):
            require_reference_logits(lab, rig, model, _ROUNDS)
            require_reference_logits(lab, rig, f"{model}, in slots that were used before,", _ROUNDS)
            require_reference_logits(
                lab, rig, f"{model}, between dummy steps,", _ROUNDS, run=_run_before_a_dummy
            )


def check_latent(lab: Lab) -> None:
    if rig := _start(lab, LATENT):
        require_reference_logits(lab, rig, LATENT)
        what = f"{LATENT}, whose blocks were read, cleared and written back,"
        require_reference_logits(lab, rig, what, run=_run_on_rewritten_blocks)


def check_encoder(lab: Lab) -> None:
    _check_encoder(lab, ENCODER)
    for feature, model in _ENCODERS.items():
        if feature in lab.features:
            lab.notes.append(f"With {feature!r}, on {model}")
            _check_encoder(lab, model, dtype=lab.finest_dtype)


def _check_encoder(lab: Lab, model: str, **settings: object) -> None:
    context = lab.configure().max_model_len
    if rig := _start(lab, model, max_num_batched_tokens=context, **settings):
        if size_bytes := rig.engine.plan.cache_bytes:
            raise CheckError("An encoder has no cache.", f"It has {format_bytes(size_bytes)}.")
        random = Random(0)
        inputs = [random_tokens(random, rig.config, n) for n in (1, 7, 7, 30, 2, context)]
        wanted, bound = lab.oracle_of(rig).embed(inputs), tolerance_for(rig.config).logits
        expected = f"In {model}, the embeddings of inputs of mixed lengths match the reference"
        require_close(rig.engine.embed(inputs), wanted, bound, expected)


def _start(lab: Lab, model: str, **settings: object) -> Rig | None:
    rig = lab.start_if_supported(model, warm_up=False, **settings)
    # Only a simulator's reading is exact.
    if rig and active_device():
        reported, taken = rig.engine.plan.cache_bytes, rig.spy.cache_growth_bytes
        if abs(taken - reported) > _ROUNDING_BYTES:
            raise CheckError(
                f"The cache of {model} takes the {reported:,} bytes that were reported.",
                f"It takes {taken:,}.",
                "bedplate_cache_cost and bedplate_allocate_cache",
            )
    return rig


def _run_before_a_dummy(parts: Parts, step: Step) -> Tensor:
    logits = to_host(parts.runner.run(step))
    lengths = zip(step.query_lens, step.cached_lens, strict=True)
    parts.run_step([SequenceShape(query_len=new, cached_len=cached) for new, cached in lengths])
    return logits


def _run_on_rewritten_blocks(parts: Parts, step: Step) -> Tensor:
    cache = parts.cache
    for layer in cache.paged_layers:
        shapes = [(cache.block_size, *x) for x in parts.config.model.layers[layer].token_shapes]
        for block in (block for table in step.block_tables for block in table):
            contents = cache.read_block(layer, block)
            if (found := [tuple(x.shape) for x in contents]) != shapes:
                expected = f"read_block gives the rotated keys and the latents, as {shapes}."
                raise CheckError(expected, f"Their shapes are {found}.", "Cache.read_block")
            cache.write_block(layer, block, *(x * 0 for x in contents))
            cache.write_block(layer, block, *contents)
    return parts.runner.run(step)
