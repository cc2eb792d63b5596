"""Prompts with images match the reference, through chunks and beside a prompt without any."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

from bedplate import ChatPrompt, SamplingParams
from bedplate.plugin import (
    Config,
    EncoderAttentionSpec,
    Ops,
    Progress,
    ReplyFormat,
    ReplySpec,
    hookimpl,
)
from bedplate.plugin.experimental import ImageEncoder, ImageSpan, PromptImage, Vision
from bedplate_testing.kit.checkpoints import SEEING, SEEING_AHEAD
from bedplate_testing.kit.checks.generation import require_reference_logprobs
from bedplate_testing.kit.lab import Lab, tight_cache
from bedplate_testing.kit.oracle import Oracle
from bedplate_testing.kit.own_models import IMAGE_TOKEN
from bedplate_testing.kit.script import random_tokens
from bedplate_testing.kit.spy import Parts, Spy
from bedplate_testing.kit.tolerance import require_close, tolerance_for

_GRIDS = (3, 7), (5, 4), (2, 9)
_IMAGES = [
    PromptImage(
        placeholder="",
        text="",
        spans=[ImageSpan(key=bytes([n]), height=h, width=w, load=partial(int, h * w))],
    )
    for n, (h, w) in enumerate(_GRIDS)
]
_REPLY = ReplySpec(format=ReplyFormat(name="none", signs=()), markers={})


class _RandomRows(Vision, ImageEncoder):
    """Its pixels are only a number of tokens, which also seeds their rows."""

    cache_tokens, encoder_bytes = 64, 0

    def __init__(self, hidden_size: int) -> None:
        self._hidden_size = hidden_size

    def read(self, image: object) -> PromptImage:
        raise AssertionError("The check makes its own prompts.")

    def load_encoder(self, ops: Ops, buckets: Sequence[int]) -> ImageEncoder:
        return self

    def encode(self, pixels: Any) -> Tensor:
        generator = torch.Generator().manual_seed(pixels)
        return torch.randn(2, pixels, self._hidden_size, generator=generator).bfloat16().float()

    def warm_up(self, progress: Progress) -> int:
        return 0

    def close(self) -> None:
        pass


class _SeeingSpy(Spy):
    @hookimpl
    def bedplate_vision(self, config: Config) -> Vision:
        return _RandomRows(config.model.hidden_size)


class _SeeingOracle(Oracle):
    def logits(self, token_ids: Sequence[int]) -> Tensor:
        return super().logits(_with_images(token_ids))


def _with_images(token_ids: Sequence[int]) -> ChatPrompt:
    images = _IMAGES if IMAGE_TOKEN in token_ids else ()
    return ChatPrompt(token_ids, _REPLY, may_reason=False, images=images)


def check_images(lab: Lab) -> None:
    if "images" not in lab.features:
        lab.notes.append("Not tried: it is not declared")
        return
    for model in [SEEING, SEEING_AHEAD] if "image-attention" in lab.features else [SEEING]:
        rig = lab.start(model, _SeeingSpy(tight_cache), quantization=None)
        config, random = rig.config, Random(0)
        tolerance = tolerance_for(config)
        # The last image lies across the end of a step.
        gaps = 3, 1, config.max_model_len // 2 - 55
        prompt = []
        for gap, (height, width) in zip(gaps, _GRIDS, strict=True):
            prompt += [*random_tokens(random, config, gap), *[IMAGE_TOKEN] * (height * width)]
        prompts = [[*prompt, *random_tokens(random, config, 2)], random_tokens(random, config, 5)]
        params = SamplingParams(
            max_tokens=6, ignore_eos=True, seed=0, logprobs=128, logit_bias={IMAGE_TOKEN: -100}
        )
        outputs = rig.engine.generate([*map(_with_images, prompts)], params)
        scored = rig.engine.logits(_with_images(prompts[0]))
        with closing(_SeeingOracle(lab.checkpoint(model), kind=_SeeingSpy)) as oracle:
            expected = f"In {model}, a prompt's logits match the reference"
            require_close(scored, oracle.logits(prompts[0]), tolerance.logits, expected)
            for output in outputs:
                expected = f"In {model}, the logits after a prompt match the reference"
                require_reference_logprobs(oracle, output, tolerance.logits, expected)
        lab.notes.append(model)
    rig.call(partial(_check_patches, bound=tolerance.op))


def _check_patches(parts: Parts, bound: float) -> None:
    model, device = parts.runner.model, parts.device.torch_device
    like = parts.ops.embed(torch.ones(1, dtype=torch.int64).to(device), model.weights["embedding"])
    spec = EncoderAttentionSpec(num_heads=2, head_size=72, scale=0.1)
    inputs = torch.randn(3, 50, 144, generator=torch.Generator().manual_seed(0)).to(like.dtype)
    query, key, value = (x.to(device) for x in inputs)
    q, k, v = inputs.float().view(3, 50, 2, 72).transpose(1, 2)
    for count, is_real in (50, None), (31, (torch.arange(50) < 31).to(device)):
        wanted = ((q @ k[:, :count].mT * spec.scale).softmax(-1) @ v[:, :count]).transpose(0, 1)
        actual = parts.ops.patch_attention(query, key, value, is_real, spec).cpu().float()
        expected = f"patch_attention over {count} of 50 rows matches the reference"
        require_close(actual, wanted.flatten(1), bound, expected, "Ops.patch_attention")
