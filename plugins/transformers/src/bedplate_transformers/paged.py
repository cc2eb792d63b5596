"""The paged way: one pass of the module for a whole step, with attention on the device's cache."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from bedplate.plugin import AttentionSpec, Cache, Step
from bedplate_transformers.attention import AttentionCall
from bedplate_transformers.network import Network


def run_paged(
    network: Network, layers: Sequence[AttentionSpec], step: Step, cache: Cache
) -> Tensor:
    """Return the logits of `step.rows`. Each call of attention has the next layer of the cache."""
    backend, ops = network.backend, network.backend.ops
    batch = ops.prepare(step, cache)
    waiting = list(zip(layers, cache.layers, strict=True))[::-1]

    def attend(call: AttentionCall) -> Tensor:
        spec, layer_cache = waiting.pop()
        query, key, value = (
            backend.rows(_side_by_side(x, spec.head_size))
            for x in (call.query, call.key, call.value)
        )
        if call.sinks is not None and (sinks := network.weight_of(call.sinks)):
            mixed = ops.sink_attention(query, key, value, sinks, batch, layer_cache, spec)
        else:
            mixed = ops.attention(query, key, value, batch, layer_cache, spec)
        heads = mixed.float().reshape(1, -1, spec.num_heads, spec.head_size)
        return heads[..., : call.value.shape[3]].contiguous()

    # Not every model can return no logits.
    rows = batch.rows if step.rows else batch.rows.new_zeros(1)
    logits = network.run_batch(batch.token_ids[None], batch.positions[None], rows, attend)
    if waiting:
        raise RuntimeError(f"{len(waiting)} of the model's attention layers did not run")
    return logits[0, : len(step.rows)]


def _side_by_side(heads: Tensor, size: int) -> Tensor:
    """Return `[1, tokens, features]`. Zeros widen keys or values to the size of the others."""
    if shortfall := size - heads.shape[3]:
        heads = functional.pad(heads, (0, shortfall))
    return heads.transpose(1, 2).flatten(2)
