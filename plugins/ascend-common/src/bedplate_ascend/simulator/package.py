"""Serves the stand-in as `torch_npu`, whose import adds the vendor's calls to `torch.npu`.

It has one call of `acl` too, which is CANN's own package.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from bedplate_ascend.simulator import (
    attention,
    compression,
    formats,
    fused,
    graphs,
    profiler,
    quantization,
)
from bedplate_ascend.simulator.chip import Chip, InternalFormatSwitch, active_chip
from bedplate_ascend.simulator.options import AscendSimulatorOptions
from bedplate_testing.simulation import ServedModule, names_from, serve_modules

_CHIP_CALLS = (
    "is_available",
    "device_count",
    "set_device",
    "synchronize",
    "current_stream",
    "get_soc_version",
    "get_device_name",
    "set_compile_mode",
    "manual_seed",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "max_memory_allocated",
    "memory_stats",
    "reset_peak_memory_stats",
    "empty_cache",
)
_ATB_CALLS: tuple[Callable[..., None], ...] = (
    attention.reshape_and_cache,
    attention.flash_attention,
    attention.flash_attention_v3,
    attention.paged_attention,
    attention.paged_attention_splitfuse,
    attention.paged_attention_splitfuse_v2,
    fused.rotary_embedding,
    fused.matmul_add_fp32,
)


def install_package(options: AscendSimulatorOptions) -> Chip:
    chip = active_chip()
    chip.reset(options)
    _publish(chip)
    return chip


@cache
def _publish(chip: Chip) -> None:
    npu = {
        **names_from(chip, *_CHIP_CALLS),
        **names_from(graphs, "NPUGraph", "graph", "graph_pool_handle"),
        "config": InternalFormatSwitch(chip),
    }
    root = {
        **names_from(formats, "empty_with_format", "get_npu_format", "npu_format_cast"),
        **names_from(fused, "npu_rms_norm", "npu_add_rms_norm", "npu_swiglu"),
        **names_from(fused, "npu_apply_rotary_pos_emb"),
        **names_from(quantization, "npu_quantize", "npu_dynamic_quant", "npu_quant_matmul"),
        **names_from(quantization, "npu_quant_grouped_matmul_dequant"),
        **names_from(compression, "npu_matmul_compress_dequant"),
        **{f"_npu_{call.__name__}": _through_atb(chip, call) for call in _ATB_CALLS},
        "npu_fusion_attention": _only_imported,
    }
    serve_modules(
        {
            "torch_npu": ServedModule(root, imports=["torch_npu.npu", "torch_npu.profiler"]),
            "torch_npu.profiler": ServedModule(
                names_from(profiler, "ProfilerActivity", "profile", "tensorboard_trace_handler")
            ),
            "torch_npu.npu": ServedModule(npu, into=chip.simulated.module),
            "torch_npu.npu.utils": ServedModule(names_from(chip, "get_cann_version")),
            "acl": ServedModule(imports=["acl.rt"]),
            "acl.rt": ServedModule({"set_device": partial(chip.count_references, change=1)}),
        }
    )


def _only_imported(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError("The stand-in has this name only because transformers imports it.")


def _through_atb(chip: Chip, call: Callable[..., None]) -> Callable[..., None]:
    """ATB is loaded by the first call, so the names exist even where it is not installed."""

    @wraps(call)
    def load_and_call(*args: Any, **kwargs: Any) -> None:
        chip.load_atb()
        call(*args, **kwargs)

    return load_and_call
