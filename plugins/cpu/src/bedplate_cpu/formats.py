"""Which format each matrix is packed in."""

from __future__ import annotations

import re

from bedplate.plugin import Config, WeightSpec
from bedplate_cpu._native import Format
from bedplate_cpu.options import CpuOptions

BITS = {Format.int4: 4, Format.int5: 5, Format.int6: 6}
"""Of the formats whose codes stand for the levels of `_native.levels_of`."""

MATRIX_ROLES = ("embedding", "head", "linear", "stack", "router")

# AVX-512 without VNNI needs two instructions for int16, and has only two ports to run them.
_LEVELS_WITH_FAST_INT16 = ("avx2", "avx2_vnni", "avx512_vnni", "amx")
_LEVELS_WITH_BFLOAT16 = ("amx", "neon_bf16")
# A matrix that widens an MLP, under our names or those of transformers, and its layer.
_WIDENING = re.compile(
    r"\.(?P<layer>\d+)\.(.*[._])?((?<!key_)(?<!value_)up|gate_proj|fc1|c_fc|fc_in|h_to_4h|w1|w3)(_proj)?(\.|$)"
)


class Formats:
    def __init__(self, config: Config, level: str) -> None:
        self._level, self._plain = level, Format[config.dtype]
        self._num_layers = max(1, len(config.model.whole.layers))
        self._first_layer = config.layer_range.start
        arithmetic = config.options(CpuOptions).arithmetic
        is_faster = level in _LEVELS_WITH_FAST_INT16 and not self._splits_inputs(self._plain)
        wants_int16 = is_faster if arithmetic == "auto" else arithmetic == "int16"
        is_int16 = wants_int16 and self._plain is not Format.float32
        self._linear = self._head = self._unquantized = Format.int16 if is_int16 else self._plain
        if quantization := config.settings.quantization:
            # The head's errors go straight into the logits, so it has more bits.
            self._linear = Format[quantization]
            self._head = Format.int6 if self._linear is Format.int4 else Format.int8

    def choose(self, spec: WeightSpec) -> Format:
        """Return the format of a weight that has one of `MATRIX_ROLES`."""
        # A table that is only looked up gains no speed from integers.
        others = {"embedding": self._plain, "head": self._head, "router": Format.float32}
        if spec.role in others:
            return others[spec.role]
        if not spec.is_quantizable:
            return self._unquantized
        is_spared = self._linear is Format.int4 and not self._is_insensitive(spec)
        return Format.int5 if is_spared else self._linear

    def can_adopt(self, spec: WeightSpec, saved: Format) -> bool:
        """A saved checkpoint keeps the bits that it gave each weight."""
        is_lossy = self._linear in BITS and spec.role in ("head", "linear", "stack")
        return saved is self.choose(spec) or (is_lossy and saved is not Format.int16)

    def describe(self) -> str:
        plain = self._plain.name
        if self._splits_inputs(self._linear):
            return f"{plain}, multiplied by two bfloat16 for each input"
        return {
            Format.int16: f"{plain}, multiplied as scaled int16",
            Format.int8: f"int8, from {plain}",
            Format.int6: f"int6 with an int8 head, from {plain}",
            Format.int4: f"int4, with more bits in sensitive matrices, from {plain}",
        }.get(self._linear, f"{plain}, multiplied as float32")

    def _is_insensitive(self, spec: WeightSpec) -> bool:
        """Per weight, rounding costs least in the widening matrices of a model's middle half."""
        if not (match := _WIDENING.search(spec.name)):
            return False
        depth = (self._first_layer + int(match["layer"]) + 0.5) / self._num_layers
        return 0.25 <= depth < 0.75

    def _splits_inputs(self, stored: Format) -> bool:
        return stored is Format.bfloat16 and self._level in _LEVELS_WITH_BFLOAT16
