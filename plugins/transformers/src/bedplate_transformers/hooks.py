"""The entry point. transformers is imported only for a model that needs it."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from bedplate.plugin import (
    Adjustment,
    Cache,
    Config,
    Manifest,
    Options,
    Runner,
    UnsupportedError,
    WarmUp,
    hookimpl,
)
from bedplate.plugin.experimental import DescribedModel, StoredTensor
from bedplate_transformers.blueprint import FallbackSpec, Way
from bedplate_transformers.describing import describe
from bedplate_transformers.model import FallbackModel

_DEFAULT_SEQUENCES = 8
_DEFAULT_STEP_TOKENS = 512
_DEFAULT_UNCHUNKED_LEN = 4096


class TransformersOptions(Options):
    force: bool = Field(default=False, description="Take even the models that Bedplate implements.")
    way: Literal["auto", Way] = Field(
        default="auto", description="The fastest way to try. 'auto' tries them all, fastest first."
    )


manifest = Manifest(contract=1, options=TransformersOptions)


@hookimpl
def bedplate_describe_model(
    raw: Mapping[str, Any],
    tensors: Sequence[StoredTensor] | None,
    is_implemented: bool,
    options: Mapping[str, Options],
    may_import_torch: bool,
) -> DescribedModel | None:
    ours = (each for each in options.values() if isinstance(each, TransformersOptions))
    chosen = next(ours, TransformersOptions())
    if is_implemented and not chosen.force:
        return None
    if fused := next((each for each in tensors or () if each.is_weight), None):
        raise UnsupportedError(
            f"{fused.path} names its tensors for Bedplate's own families, so transformers cannot "
            "run it. Leave out transformers.force, or use the model's safetensors."
        )
    num_stored = sum(math.prod(each.shape) for each in tensors) if tensors else None
    fastest = "traced" if chosen.way == "auto" else chosen.way
    spec = describe(raw, fastest, num_stored, may_import_torch=may_import_torch)
    if spec is None and is_implemented:
        raise UnsupportedError(
            "transformers.force is set, but config.json does not name one of transformers' "
            "causal language models. Leave the option out."
        )
    if spec is None:
        return None
    if tensors is not None:
        stored = tuple((each.name, each.shape) for each in tensors)
        is_plain = not any(each.is_decoded for each in tensors)
        spec = replace(spec, stored=stored, has_plain_weights=is_plain)
    return DescribedModel(model_class=FallbackModel, spec=spec)


@hookimpl
def bedplate_adjust_config(config: Config) -> list[Adjustment]:
    if not (isinstance(config.model, FallbackSpec) and config.model.keeps_sequences):
        return []
    reason = "this model's state is transformers' own, outside the paged cache"
    changes = [
        Adjustment(setting="enable_prefix_caching", value=False, reason=reason),
        Adjustment(setting="speculative", value=None, reason=reason),
        Adjustment(setting="kv_connector", value=None, reason=reason),
    ]
    if config.is_default("max_num_seqs"):
        reason = "sequences run one by one, and their state is outside the memory budget"
        changes.append(Adjustment(setting="max_num_seqs", value=_DEFAULT_SEQUENCES, reason=reason))
    if config.is_default("max_num_batched_tokens") and config.model.blueprint.resumes_chunks:
        setting, reason = "max_num_batched_tokens", "transformers holds a chunk's scores in memory"
        changes.append(Adjustment(setting=setting, value=_DEFAULT_STEP_TOKENS, reason=reason))
    is_long = config.is_default("max_model_len") and config.max_model_len > _DEFAULT_UNCHUNKED_LEN
    if is_long and not config.model.blueprint.resumes_chunks:
        setting, reason = "max_model_len", "a prompt takes one pass, outside the memory budget"
        changes.append(Adjustment(setting=setting, value=_DEFAULT_UNCHUNKED_LEN, reason=reason))
    return changes


@hookimpl
def bedplate_warm_up(config: Config, runner: Runner, cache: Cache) -> WarmUp | None:
    """Check the model, even if `warm_up` is off. No request holds a block at this point."""
    if not isinstance(config.model, FallbackSpec):
        return None
    from bedplate_transformers.runner import FallbackRunner

    started = time.perf_counter()
    divergence = runner.find(FallbackRunner).check(cache)
    summary = f"checked against the plain forward pass: a median KL of {divergence:.0e}"
    return WarmUp(summary=summary, seconds=time.perf_counter() - started)
