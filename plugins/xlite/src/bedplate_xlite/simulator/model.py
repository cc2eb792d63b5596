"""The methods of `Model`, and what they refuse."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import astuple
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from bedplate_ascend.simulator.chip import active_chip
from bedplate_testing.simulation import require
from bedplate_xlite.simulator.attributes import Bound
from bedplate_xlite.simulator.forward_pass import Sequences, run_forward_pass
from bedplate_xlite.simulator.ranks import Links, Ranks
from bedplate_xlite.simulator.runtime import Runtime
from bedplate_xlite.simulator.weights import Weights, raw_memory, take_weights

Caches = Sequence[Sequence[Tensor]]


def model_methods(version: str, compiled_for: str | None) -> dict[str, Any]:
    # rc4 refuses a tensor that is not contiguous, where rc0 misreads it.
    checks_strides = version == "rc4"

    def init(self: Bound, config: Bound, rank: int = 0) -> None:
        if compiled_for and not torch.__version__.startswith(f"{compiled_for}."):
            os.abort()  # It reads a tensor's fields where that torch had them.
        settings = SimpleNamespace(**config.fields, rank=rank, version=version)
        self.fields["weights"] = take_weights(settings, self.fields, checks_strides=checks_strides)

    def get_tensor_pool_size(self: Bound, dbg: int = 0) -> int:
        active_chip().count_references(0, -1)  # It drops a runtime that never set the chip.
        return _pool_mib(self)

    # rc4 has `aux_outputs` before the stream only in its overload for `ModelAttnMeta`.
    def forward(
        self: Bound,
        rt: Runtime,
        input: Tensor,
        attn_meta: Bound,
        kv_cache: Caches,
        freqs_cis: Tensor,
        output: Tensor,
        curr_stream: int = 0,
    ) -> None:
        _check_runtime(self, rt, curr_stream)
        weights, device = _weights_of(self), active_chip().simulated
        with device.one_launch():
            _forward(
                weights, rt.ranks, input, attn_meta, kv_cache, freqs_cis, output, checks_strides
            )

    return {"init": init, "get_tensor_pool_size": get_tensor_pool_size, "forward": forward}


def _weights_of(model: Bound) -> Weights:
    require("weights" in model.fields, "Model.init has not been called.")
    weights: Weights = model.fields["weights"]
    return weights


def _pool_mib(model: Bound) -> int:
    """Room for the widest activations of `max_m` tokens, and for a tile of attention scores."""
    config = _weights_of(model).config
    qkv = (config.n_heads + 2 * config.n_kv_heads) * config.head_dim
    per_token = 2 * config.hidden_size + max(2 * qkv, 3 * config.intermediate_size)
    size_bytes: int = 2 * (config.max_m * per_token + 128 * config.max_seq_len)
    return -(-size_bytes >> 20)


def _check_runtime(model: Bound, runtime: Runtime, stream: int) -> None:
    chip, config = active_chip(), _weights_of(model).config
    wanted = config.rank, config.def_tp_size, config.def_dp_size
    require(astuple(runtime.ranks) == wanted, "The runtime's ranks are not the model's.")
    sizes = config.moe_tp_size, config.moe_ep_size
    require(runtime.expert_sizes == sizes, "The runtime shares the experts otherwise.")
    require(runtime.pool_mib > 0, "xlite runtime not inited: it has no tensor pool.")
    require(runtime.pool_mib >= _pool_mib(model), "The tensor pool is too small for this model.")
    require(stream in (0, chip.current_stream().npu_stream), f"{stream!r} is not a stream.")
    require(not chip.simulated.capturing, "Xlite runs on its own stream, outside any capture.")


def _forward(
    weights: Weights,
    ranks: Ranks,
    input: Tensor,
    meta: Bound,
    kv_cache: Caches,
    freqs_cis: Tensor,
    output: Tensor,
    checks_strides: bool,
) -> None:
    config, dtype = weights.config, weights.embed.dtype
    read = partial(raw_memory, checks_strides=checks_strides)
    sequences = _plan(config, meta)
    count = len(sequences.slots)
    # Whatever their type, the kernel reads ids as 32-bit.
    ids = read("input", input, (torch.int32, torch.int64), [count]).view(torch.int32)[:count]
    vocab_size = config.vocab_size * ranks.tp_size
    require(bool(((ids >= 0) & (ids < vocab_size)).all()), "A token id is out of range.")
    hidden = read("output", output, dtype, [None, config.hidden_size])
    require(len(hidden) >= count, f"input's size {count} > output's size {len(hidden)}")
    table = read("freqs_cis", freqs_cis, dtype, [None, config.rope_head_dim])
    require(len(table) >= config.max_seq_len, "freqs_cis must have max_seq_len rows.")
    positions = read("positions", meta.fields["positions"], torch.int64, [count])
    require(
        len(kv_cache) == config.n_layers and all(len(pair) == 2 for pair in kv_cache),
        f"check kv cache failed: it must be {config.n_layers} pairs of tensors.",
    )
    shape = [None, config.block_size, config.n_kv_heads, config.head_dim]
    caches = [[read("kv_cache", half, dtype, shape) for half in pair] for pair in kv_cache]
    ranks.check_in_step(len(hidden))
    links = Links(ranks, padded_rows=len(hidden))
    hidden[:count] = run_forward_pass(weights, ids, table[positions], sequences, caches, links)


def _plan(config: SimpleNamespace, meta: Bound) -> Sequences:
    """Derive the slots from the block tables: no token can opt out of being cached."""
    lens, cached_lens, tables = (
        meta.fields[name] for name in ("lens", "cached_lens", "block_tables_cpu")
    )
    require(
        0 < len(lens) == len(cached_lens) == len(tables) <= config.max_batch_size,
        f"invalid batchSize: {len(lens)}, with max_batch_size {config.max_batch_size}.",
    )
    require(
        0 < sum(lens) <= config.max_m,
        f"invalid attnMeta batched tokens({sum(lens)}), with max_m {config.max_m}.",
    )
    size = config.block_size
    contexts = [cached + length for cached, length in zip(cached_lens, lens, strict=True)]
    require(max(contexts) <= config.max_seq_len, f"{max(contexts)} tokens exceed max_seq_len.")
    slots = []
    for cached, context, table in zip(cached_lens, contexts, tables, strict=True):
        require(len(table) * size >= context, f"block table too small for {context} tokens.")
        slots += [table[at // size] * size + at % size for at in range(cached, context)]
    width = max(map(len, tables))
    padded = [[*table, *[0] * (width - len(table))] for table in tables]
    return Sequences(
        lens, *(torch.tensor(part, device="cpu") for part in (contexts, padded, slots))
    )
