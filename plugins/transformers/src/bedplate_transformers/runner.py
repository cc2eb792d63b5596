"""The runner of a model that transformers defines."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import cast

import torch
from torch import Tensor

from bedplate.plugin import (
    BedplateError,
    Cache,
    MemoryTag,
    ModelError,
    Runner,
    SequenceShape,
    Step,
    UnsupportedError,
)
from bedplate_transformers.blueprint import WAYS, FallbackSpec
from bedplate_transformers.building import build_module, quietly
from bedplate_transformers.check import Room, make_texts, run_both
from bedplate_transformers.network import Network
from bedplate_transformers.packed import Backend
from bedplate_transformers.paged import run_paged
from bedplate_transformers.sequential import Sequences

# The most that the median token may diverge. Both passes have the same weights, but only one has
# the cache, and rounded activations make the two drift apart.
_FLOAT32_KL = 1e-4
_ROUNDED_KL = 0.1


class FallbackRunner(Runner):
    """Runs steps in the way that the survey chose, and checks that way on the real weights."""

    def __init__(self, inner: Runner) -> None:
        super().__init__(inner)
        self._spec = cast(FallbackSpec, self.model.config.model)
        self._blueprint = self._spec.blueprint
        self._cache: Cache | None = None
        self._network: Network | None = None
        self._sequences: Sequences | None = None

    def run(self, step: Step) -> Tensor:
        if self._blueprint.way == "traced":
            return self.inner.run(step)
        network = self._get_network()
        assert self._cache
        with torch.inference_mode():
            if self._blueprint.way == "paged":
                return run_paged(network, self._blueprint.layers, step, self._cache)
            if self._sequences is None:
                self._sequences = Sequences(network, self._blueprint, self._spec.vocab_size)
            return self._sequences.run(step)

    def check(self, cache: Cache) -> float:
        """Return the median KL divergence from the plain forward pass, or refuse the model."""
        config = self.model.config
        try:
            divergence = self._measure_divergence(cache)
        except BedplateError:
            raise
        except Exception as error:  # The core would leave the plugin out, and serve unchecked.
            raise self._refusal(f"fails with {error!r}") from error
        finally:
            self._sequences = None
        is_float32 = {config.dtype, config.kv_cache_dtype} == {"float32"}
        is_plain = self._spec.has_plain_weights and not config.settings.quantization
        limit = _FLOAT32_KL if is_float32 and is_plain else _ROUNDED_KL
        if not divergence <= limit:
            raise self._refusal(f"differs from its plain forward pass by a KL of {divergence:.2g}")
        return divergence

    def bind(self, cache: Cache) -> None:
        self._cache, self._sequences = cache, None
        super().bind(cache)

    def release(self, tags: Collection[MemoryTag]) -> None:
        self._sequences = None
        if "kv_cache" in tags:
            self._cache = None
        if "weights" in tags:
            self._network = None
        super().release(tags)

    def describe(self) -> Mapping[str, str]:
        way, why = self._blueprint.way, self._blueprint.why_not_faster
        facts = {**super().describe(), "through transformers": f"{way}: {WAYS[way]}"}
        if why:
            facts["no faster, because"] = why
        if self._spec.keeps_sequences:
            facts["off for this model"] = "prefix caching, speculation and KV connectors"
        return facts

    def close(self) -> None:
        self._cache = self._network = self._sequences = None
        super().close()

    def _get_network(self) -> Network:
        if self._network is None:
            module, roles = build_module(self._blueprint.config_json), self._blueprint.roles
            self._network = Network(module, roles, self.model.weights, self._find_backend())
        return self._network

    def _find_backend(self) -> Backend:
        """Learn the activations' type and device, which are those that `embed` returns."""
        assert self._cache
        ops, weights = self.model.ops, self.model.weights.values()
        step = Step.made_up([SequenceShape(query_len=1)], self._cache)
        token_ids = ops.prepare(step, self._cache).token_ids
        table = next((each for each in weights if each.spec.role == "embedding"), None)
        table = table or next((each for each in weights if each.spec.role == "head"), None)
        dtype = ops.embed(token_ids, table).dtype if table else torch.float32
        return Backend(ops, dtype, token_ids.device)

    def _measure_divergence(self, cache: Cache) -> float:
        config, network = self.model.config, self._get_network()
        room = Room(
            max_model_len=config.max_model_len,
            max_tokens=config.max_rows,
            max_sequences=config.settings.max_num_seqs,
            num_groups=len(config.cache_groups),
            num_blocks=cache.num_blocks,
            block_size=cache.block_size,
        )
        texts = make_texts(network, self._spec.vocab_size, room)
        with quietly():
            with torch.inference_mode():
                plain = [network.run_plain(text) for text in texts]
            if any(logits.isnan().any() for logits in plain):
                raise ModelError(
                    f"{self._spec.architecture} gives NaN even in its plain forward pass, so its "
                    "files may be damaged. Download them again, or else try dtype=float32."
                )
            both = run_both(self.run, texts, plain, room)
        expected, actual = (logits.double().log_softmax(dim=-1) for logits in both)
        # A model may rule a token out, with a logit of minus infinity.
        terms = (expected.exp() * (expected - actual)).masked_fill(expected.isneginf(), 0)
        # The median, since rounding can send a few tokens to other experts.
        return terms.sum(dim=-1).median().abs().item()

    def _refusal(self, problem: str) -> UnsupportedError:
        ways, way = list(WAYS), self._blueprint.way
        slower = ways[ways.index(way) + 1 :]
        remedy = f"Try the option transformers.way={slower[0]}, or" if slower else "Try"
        return UnsupportedError(
            f"{self._spec.architecture}, run through transformers in the {way} way, {problem}. "
            f"{remedy} dtype=float32 with no quantization or kv_cache_dtype."
        )
