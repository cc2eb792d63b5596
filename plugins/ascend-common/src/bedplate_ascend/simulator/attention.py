"""ATB's cache and attention calls: their signatures, and what they refuse."""

from __future__ import annotations

import torch
from torch import Tensor

from bedplate_ascend.simulator import attention_kernels as kernels
from bedplate_ascend.simulator.attention_kernels import FIXED_MASK_SIZE
from bedplate_ascend.simulator.chip import active_chip
from bedplate_ascend.simulator.formats import TILE, Format
from bedplate_ascend.simulator.operands import HALVES, expect, expect_host_lengths
from bedplate_testing.simulation import require

_LARGEST_HEAD = 256
_LARGEST_BLOCK_ELEMENTS = 128 * 128
_MOST_SEQUENCES = 2000
_WIDEST_CHUNKED_QUERY = 16384


def reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    expect("key", key, HALVES, [None, None, None])
    expect("value", value, key.dtype, key.shape)
    expect("slot_indices", slot_indices, torch.int32, [len(key)])
    _check_caches(key_cache, value_cache, key.dtype, *key.shape[1:])
    kernels.store(key, value, key_cache, value_cache, slot_indices, active_chip().is_310p)


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Tensor,
) -> None:
    lengths = _check_prompts(query, key, value, seq_len, num_heads, num_kv_heads, out)
    _check_tiled_mask(mask, rows=mask.shape[1] * TILE if mask.ndim == 4 else None)
    kernels.attend_to_prompts(query, key, value, mask, False, lengths, scale_value, out)


def flash_attention_v3(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    *,
    mask_type: int | None = 3,
    out: Tensor,
) -> None:
    require(mask_type in (3, None), f"mask_type must be 3, not {mask_type}.")
    _check_cann("SelfAttentionOperation")
    lengths = _check_prompts(query, key, value, seq_len, num_heads, num_kv_heads, out)
    _check_tiled_mask(mask, rows=FIXED_MASK_SIZE, tiles=FIXED_MASK_SIZE // TILE)
    kernels.attend_to_prompts(query, key, value, mask, True, lengths, scale_value, out)


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Tensor,
    *,
    workspace: Tensor | None = None,
) -> None:
    tiled = active_chip().is_310p
    _check_query(query, num_heads, num_kv_heads, out)
    if not tiled:
        # An A2 plans the kernel from the lengths, so a graph could not follow them.
        expect_host_lengths("context_lens", context_lens)
        context_lens = context_lens.to(query.device)
    _check_pages(query, key_cache, value_cache, num_kv_heads, block_table, context_lens, len(query))
    lengths = [1] * len(query)
    kernels.attend_to_cache(
        query,
        key_cache,
        value_cache,
        tiled,
        block_table,
        context_lens,
        None,
        False,
        lengths,
        scale_value,
        out,
    )


def paged_attention_splitfuse(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: Tensor,
) -> None:
    lengths = _check_chunks(query, seq_len, num_heads, num_kv_heads, out)
    _check_pages(
        query, key_cache, value_cache, num_kv_heads, block_table, context_lens, len(lengths)
    )
    _check_tiled_mask(mask, rows=-(-len(query) // TILE) * TILE)
    kernels.attend_to_cache(
        query,
        key_cache,
        value_cache,
        True,
        block_table,
        context_lens,
        mask,
        False,
        lengths,
        scale_value,
        out,
    )


def paged_attention_splitfuse_v2(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    *,
    mask_type: int | None = 5,
    out: Tensor,
) -> None:
    require(mask_type in (5, None), f"mask_type must be 5, not {mask_type}.")
    _check_cann("PagedAttentionOperation")
    lengths = _check_chunks(query, seq_len, num_heads, num_kv_heads, out)
    _check_pages(
        query, key_cache, value_cache, num_kv_heads, block_table, context_lens, len(lengths)
    )
    expect("mask", mask, torch.float16, [FIXED_MASK_SIZE, FIXED_MASK_SIZE])
    kernels.attend_to_cache(
        query,
        key_cache,
        value_cache,
        True,
        block_table,
        context_lens,
        mask,
        True,
        lengths,
        scale_value,
        out,
    )


def _check_cann(operation: str) -> None:
    # torch_npu has the call whatever CANN is installed. It is ATB that lacks the mask type.
    if (chip := active_chip()).options.cann == "9.0":
        chip.end_queue(f"{operation} setup failed!")


def _check_chunks(
    query: Tensor, seq_len: Tensor, num_heads: int, num_kv_heads: int, out: Tensor
) -> list[int]:
    lengths = _check_packed_query(query, seq_len, num_heads, num_kv_heads, out)
    width = num_heads * query.shape[2]
    require(width <= _WIDEST_CHUNKED_QUERY, f"Heads × size is {width}, above the limit of 16384.")
    return lengths


def _check_query(query: Tensor, num_heads: int, num_kv_heads: int, out: Tensor) -> None:
    expect("query", query, HALVES, [None, num_heads, None])
    expect("out", out, query.dtype, query.shape, contiguous=True)
    require(
        num_kv_heads > 0 and num_heads % num_kv_heads == 0,
        f"num_kv_heads {num_kv_heads} must divide num_heads {num_heads}.",
    )
    head_size = query.shape[2]
    require(
        head_size % TILE == 0 and head_size <= _LARGEST_HEAD,
        f"The head size must be a multiple of {TILE} up to {_LARGEST_HEAD}, not {head_size}.",
    )


def _check_packed_query(
    query: Tensor, seq_len: Tensor, num_heads: int, num_kv_heads: int, out: Tensor
) -> list[int]:
    """Return each sequence's number of queries."""
    if not active_chip().is_310p:
        raise NotImplementedError("The stand-in has attention with a mask only for the 310P.")
    _check_query(query, num_heads, num_kv_heads, out)
    lengths = expect_host_lengths("seq_len", seq_len)
    require(sum(lengths) == len(query), f"seq_len sums to {sum(lengths)}, not {len(query)}.")
    require(len(lengths) <= _MOST_SEQUENCES, f"{len(lengths)} sequences exceed the limit of 2000.")
    return lengths


def _check_prompts(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: Tensor,
    num_heads: int,
    num_kv_heads: int,
    out: Tensor,
) -> list[int]:
    lengths = _check_packed_query(query, seq_len, num_heads, num_kv_heads, out)
    expect("key", key, query.dtype, [len(query), num_kv_heads, query.shape[2]])
    expect("value", value, query.dtype, key.shape)
    return lengths


def _check_pages(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    block_table: Tensor,
    context_lens: Tensor,
    num_seqs: int,
) -> None:
    head_size = query.shape[2]
    _check_caches(key_cache, value_cache, query.dtype, num_kv_heads, head_size)
    if active_chip().is_310p:
        block_size = key_cache.shape[2]
        require(
            block_size * head_size <= _LARGEST_BLOCK_ELEMENTS,
            f"Block size {block_size} × head size {head_size} exceeds {_LARGEST_BLOCK_ELEMENTS}.",
        )
    expect("block_table", block_table, torch.int32, [num_seqs, None])
    expect("context_lens", context_lens, torch.int32, [num_seqs])


def _check_caches(
    key_cache: Tensor, value_cache: Tensor, dtype: torch.dtype, num_kv_heads: int, head_size: int
) -> None:
    if active_chip().is_310p:
        require(head_size % TILE == 0, f"The head size {head_size} is not a multiple of {TILE}.")
        shape, stored = [None, num_kv_heads * head_size // TILE, None, TILE], Format.FRACTAL_NZ
    else:
        shape, stored = [None, None, num_kv_heads, head_size], Format.ND
    expect("key_cache", key_cache, dtype, shape, stored=stored, contiguous=True)
    expect("value_cache", value_cache, dtype, key_cache.shape, stored=stored, contiguous=True)
    if stored == Format.FRACTAL_NZ:
        block_size = key_cache.shape[2]
        require(block_size % TILE == 0, f"The block size {block_size} is not a multiple of {TILE}.")


def _check_tiled_mask(mask: Tensor, *, rows: int | None, tiles: int | None = None) -> None:
    shape = [1, tiles, rows, TILE]
    expect("mask", mask, torch.float16, shape, stored=Format.FRACTAL_NZ, contiguous=True)
