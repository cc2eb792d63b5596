"""Reads the config of compressed-tensors into the layouts that its weights may have."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from bedplate.modeling import Fields
from bedplate_formats.quantized import mxfp4
from bedplate_formats.quantized.grid import Cell
from bedplate_formats.quantized.scheme import (
    OTHER_FILE,
    WHOLE,
    choose,
    describe_cell,
    read_bits,
    read_block,
    read_group_size,
    refuse,
)

_INT8, _FP8 = ("I8", range(2, 9)), ("F8_E4M3", (8,))
# For each format and type of number: the dtype of the stored codes, and their possible bits.
_FORMATS: dict[str, dict[str, tuple[str, Collection[int]]]] = {
    "pack-quantized": {"int": ("I32", (2, 4, 8))},
    "int-quantized": {"int": _INT8},
    "float-quantized": {"float": _FP8},
    "naive-quantized": {"int": _INT8, "float": _FP8},
    "mxfp4-pack-quantized": {"float": ("U8", (4,))},
    "mxfp8-quantized": {"float": _FP8},
}
# Any other key that is switched on is refused: transforms, and whatever later versions add.
_CONFIG_KEYS = {
    *("quant_method", "version", "format", "config_groups", "sparsity_config", "ignore"),
    *("kv_cache_scheme", "quantization_status", "global_compression_ratio"),
    *("run_compressed", "dequantize"),
}
_GROUP_KEYS = {"targets", "format", "weights", "input_activations", "output_activations"}
_WEIGHT_KEYS = {
    *("type", "num_bits", "symmetric", "strategy", "group_size", "block_structure", "actorder"),
    *("scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How one config group stores its weights."""

    dtype: str
    bits: int
    cell: Cell
    is_symmetric: bool
    needs_g_idx: bool

    @property
    def label(self) -> str:
        kind = {"U8": "MXFP4", "F8_E4M3": "FP8"}.get(self.dtype, f"{self.bits} bits")
        return f"{kind} {describe_cell(*self.cell)}"


def read_layouts(fields: Fields) -> list[Layout]:
    """Return a layout for each group that quantises weights, or refuse the config."""
    _refuse_others(fields, _CONFIG_KEYS)
    # Pruned weights that are stored whole need no decoding.
    choose(fields.section("sparsity_config"), "format", ("dense",), "dense")
    choose(fields, "format", (*_FORMATS, "mixed-precision", "dense"), "dense")
    groups, layouts = fields.section("config_groups"), []
    for name, value in groups.raw.items():
        if isinstance(value, list):  # the name of a preset, whose meaning varies by version
            raise groups.unsupported(name, OTHER_FILE)
        group = groups.section(name)
        _refuse_others(group, _GROUP_KEYS)
        if "weights" in group:
            form = choose(group if "format" in group else fields, "format", _FORMATS)
            layouts.append(_read_layout(group.section("weights"), form))
    return layouts


def _read_layout(weights: Fields, form: str) -> Layout:
    _refuse_others(weights, _WEIGHT_KEYS)
    kind = choose(weights, "type", _FORMATS[form], "int" if "int" in _FORMATS[form] else None)
    dtype, widths = _FORMATS[form][kind]
    bits = read_bits(weights, "num_bits", widths, 8 if 8 in widths else None)
    cell, is_symmetric = _read_cell(weights), weights.flag("symmetric", True)
    if kind == "float" and not is_symmetric:
        raise weights.unsupported("symmetric", OTHER_FILE)
    if form.startswith("mx") and cell != (1, mxfp4.GROUP_SIZE):
        raise weights.invalid("group_size", f"must be {mxfp4.GROUP_SIZE} in {form}")
    if dtype == "I32" and cell[1] % 8:
        raise weights.unsupported("block_structure", f"It reads multiples of 8. {OTHER_FILE}")
    order = weights.raw.get("actorder")
    if order and order is not True:
        order = choose(weights, "actorder", ("weight", "static", "group", "dynamic"))
    needs_g_idx = order in (True, "group", "dynamic")
    if needs_g_idx and dtype != "I32":
        raise weights.unsupported("actorder", f"It reads that in pack-quantized. {OTHER_FILE}")
    return Layout(
        dtype=dtype, bits=bits, cell=cell, is_symmetric=is_symmetric, needs_g_idx=needs_g_idx
    )


def _read_cell(weights: Fields) -> Cell:
    implied = "group" if "group_size" in weights else "tensor"
    match choose(weights, "strategy", ("tensor", "channel", "group", "block"), implied):
        case "tensor":
            return WHOLE, WHOLE
        case "channel":
            return 1, WHOLE
        case "group":
            return 1, read_group_size(weights, "group_size")
        case _:
            return read_block(weights, "block_structure")


def _refuse_others(fields: Fields, known: set[str]) -> None:
    refuse(fields, (key for key in fields.raw if key not in known))
