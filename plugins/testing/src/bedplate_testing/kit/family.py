"""`bedplate check --model`: a model class against transformers, on one checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

from bedplate import Engine, ModelError, SamplingParams, SettingsError, UnsupportedError
from bedplate.plugin import Config
from bedplate_testing.kit.report import Failure, Report, Result, Subject
from bedplate_testing.kit.script import random_tokens
from bedplate_testing.kit.verdict import CheckError, expecting

if TYPE_CHECKING:
    from torch import Tensor

_NUM_TOKENS = 96
_WHERE = "the model's class: read_spec, its weights, and its layers"
_WHERE_ON_RANKS = "each weight's sharding, and the model's calls of all_reduce and all_gather"


def check_model(model: str, settings: Mapping[str, Any], options: Mapping[str, Any]) -> Report:
    """Run a checkpoint in every way that the engine has, by default in float32."""
    settings = {"dtype": "float32", "max_num_seqs": 2, "warm_up": False, **settings}
    start = partial(Engine, model, options=options)
    with start(**settings) as engine:
        plan, config = engine.plan, engine.plan.config
        if config.model.task != "generate":
            raise UnsupportedError(
                "--model checks language models, and this one generates nothing."
            )
        if config.folder is None:
            raise UnsupportedError("--model takes unquantised safetensors. Give the original.")
        token_ids = random_tokens(Random(0), config, min(_NUM_TOKENS, plan.max_model_len - 1))
        judge = partial(_judge, config, _transformers_logits(config.folder, token_ids))
        results = [
            judge("whole", "A prompt in one step", lambda: engine.logits(token_ids)),
            judge("batch", "A prompt beside another", partial(_in_a_batch, engine, token_ids)),
        ]

    def logits_with(**changes: int) -> Tensor:
        with start(**{**settings, "max_model_len": len(token_ids) + 1, **changes}) as other:
            return other.logits(token_ids)

    for name, what, changes in _other_ways():
        results.append(judge(name, what, partial(logits_with, **changes)))
    subject = Subject(
        device=plan.device,
        runners=config.settings.runner,
        simulated=config.settings.simulate,
        dtype=config.dtype,
        block_size=config.settings.block_size,
        facts={},
        model=config.model.architecture,
    )
    return Report(subject=subject, results=results)


def _other_ways() -> Iterator[tuple[str, str, dict[str, int]]]:
    yield "chunks", "A prompt in chunks of 7 tokens", {"max_num_batched_tokens": 7}
    yield "decode", "A token at a time", {"max_num_batched_tokens": 1, "max_num_seqs": 1}
    yield "tensor-ranks", "A prompt on two tensor ranks", {"tensor_parallel_size": 2}
    yield "stages", "A prompt in two stages", {"pipeline_parallel_size": 2}


def _judge(
    config: Config, wanted: Tensor, name: str, what: str, compute: Callable[[], Tensor]
) -> Result:
    from bedplate_testing.kit.tolerance import require_close, tolerance_for

    result = Result(name=name, promise=f"{what} gives the logits of transformers")
    is_divided = name in ("tensor-ranks", "stages")
    try:
        with expecting(f"{result.promise}."):
            try:
                actual = compute()
            except (UnsupportedError, SettingsError) as refusal:
                return replace(result, notes=[f"Not tried: {refusal}"])
            require_close(actual, wanted, tolerance_for(config).logits, result.promise)
    except CheckError as error:
        where = _WHERE_ON_RANKS if is_divided else _WHERE
        failure = Failure(expected=error.expected, happened=error.happened, where=where)
        return replace(result, failure=failure)
    return result


def _in_a_batch(engine: Engine, token_ids: list[int]) -> Tensor:
    """Return the prompt's logits, computed in steps that another sequence is decoding in."""
    neighbour = SamplingParams(ignore_eos=True, temperature=0)
    with engine.stream(token_ids[::-1][:5], neighbour) as stream:
        next(stream)
        return engine.logits(token_ids)


def _transformers_logits(folder: Path, token_ids: list[int]) -> Tensor:
    import torch

    try:
        import transformers
    except ImportError as error:
        raise UnsupportedError("--model needs transformers. Install it with pip.") from error
    try:
        reference = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=False, use_safetensors=True
        )
    except (ValueError, OSError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ModelError(
            f"transformers cannot load {folder}: {reason}. Use a checkpoint that it saved."
        ) from error
    with torch.no_grad():
        logits: Tensor = reference(torch.tensor([token_ids]), use_cache=False).logits[0]
    return logits
