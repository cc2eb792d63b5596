"""Finds the description of the quantisation in `config.json`, and the scheme that reads it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from bedplate.modeling import Fields
from bedplate_formats.quantized.awq import Awq
from bedplate_formats.quantized.compressed import CompressedTensors
from bedplate_formats.quantized.fp8 import Fp8, model_optimizer
from bedplate_formats.quantized.gptq import Gptq
from bedplate_formats.quantized.mxfp4 import Mxfp4
from bedplate_formats.quantized.scheme import OTHER_FILE, Scheme, choose

_KEYS = ("quantization_config", "compression_config")
_TEXT = "text_config"
_METHODS: dict[str, Callable[[Fields], Scheme]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": model_optimizer,
    "mxfp4": Mxfp4,
}


def read_scheme(config: Mapping[str, Any]) -> Scheme | None:
    """Return the scheme, or None for a plain model. Refuse one that is not implemented."""
    places = [Fields(config)]
    if isinstance(config.get(_TEXT), dict):
        places.append(places[0].section(_TEXT))
    for place in places:
        for key in filter(place.raw.get, _KEYS):
            fields = place.section(key)
            if "quant_method" not in fields:  # MLX, and early bitsandbytes
                raise place.unsupported(key, f"It names no quant_method. {OTHER_FILE}")
            return _METHODS[choose(fields, "quant_method", _METHODS)](fields)
    return None


def without_scheme(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of the same model, unquantised."""
    plain = {key: value for key, value in config.items() if key not in _KEYS}
    if isinstance(text := plain.get(_TEXT), dict):
        plain[_TEXT] = {key: value for key, value in text.items() if key not in _KEYS}
    return plain
