"""Neural Compressor's `scale_method`: how the scales of weights and activations are chosen."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Rounding = Literal["identity", "pow2", "hw_aligned", "hw_aligned_fixed", "scale_unit"]


class Rule(BaseModel, frozen=True):
    granularity: Annotated[Literal["pts", "pcs"], AnyCase] = "pts"
    """Per tensor, or per channel. An activation's channels are its tokens."""
    scale_value_type: Annotated[Literal["maxabs", "fixed_value", "opt"], AnyCase] = "maxabs"
    rounding_method: Annotated[Rounding, AnyCase] = "identity"
    backoff: float = Field(default=1, gt=0, le=1)
    """The share of the range that the peak may take."""


class Method(BaseModel, frozen=True):
    weight: Rule = Rule()
    activation: Rule = Rule()


def _named(rounding: Rounding, **of_weight: str) -> Method:
    activation = Rule(rounding_method=rounding, backoff=0.25)
    weight = {"rounding_method": rounding, "backoff": 0.5, **of_weight}
    return Method(weight=Rule.model_validate(weight), activation=activation)


def _fixed(rounding: Rounding) -> Method:
    rule = Rule(scale_value_type="fixed_value", rounding_method=rounding)
    return Method(weight=rule, activation=rule)


def _by_token(weight: Method) -> Method:
    return Method(weight=weight.weight, activation=Rule(granularity="pcs", rounding_method="pow2"))


_BY_CHANNEL = {"granularity": "pcs", "rounding_method": "pow2"}
_SEARCHED = {"scale_value_type": "opt"}
_METHODS = {
    "unit_scale": _fixed("scale_unit"),
    "hw_aligned_single_scale": _fixed("hw_aligned_fixed"),
    "maxabs_hw": _named("hw_aligned"),
    "maxabs_pow2": _named("pow2"),
    "maxabs_arbitrary": _named("identity"),
    "maxabs_hw_opt_weight": _named("hw_aligned", **_SEARCHED),
    "maxabs_pow2_opt_weight": _named("pow2", **_SEARCHED),
    "act_maxabs_hw_weights_pcs_maxabs_pow2": _named("hw_aligned", **_BY_CHANNEL),
    "act_maxabs_pow2_weights_pcs_maxabs_pow2": _named("pow2", **_BY_CHANNEL),
    "act_maxabs_hw_weights_pcs_opt_pow2": _named("hw_aligned", **_BY_CHANNEL, **_SEARCHED),
    "act_maxabs_pow2_weights_pcs_opt_pow2": _named("pow2", **_BY_CHANNEL, **_SEARCHED),
    "act_maxabs_pcs_pow2_weight_maxabs_pts_pow2_hw": _by_token(_named("hw_aligned")),
    "maxabs_pcs_pow2": _by_token(_named("pow2", **_BY_CHANNEL)),
}
_OVERRIDES = ("nodes", "layers", "layer_types")


class Methods(BaseModel, frozen=True):
    """A method for all modules, and others by a module's name, its layer or its class."""

    default: Method
    nodes: dict[str, Method] = {}
    layers: dict[int, Method] = {}
    layer_types: dict[str, Method] = {}

    @model_validator(mode="before")
    @classmethod
    def _spell_out(cls, given: Any) -> Any:
        """A name stands for a default, and an override says only how it differs from that."""
        if isinstance(given, str):
            if given.lower() not in _METHODS:
                raise ValueError(f"{given!r} is not one of {', '.join(_METHODS)}")
            return {"default": _METHODS[given.lower()]}
        try:
            default = given["default"]
            overrides = {
                key: {
                    name: {x: default.get(x, {}) | own.get(x, {}) for x in Method.model_fields}
                    for name, own in given.get(key, {}).items()
                }
                for key in _OVERRIDES
            }
        except (KeyError, TypeError, AttributeError):
            raise ValueError("it must be a name, or rules by layer with a `default`") from None
        return {"default": default, **overrides}

    @property
    def every(self) -> list[Method]:
        overrides = (self.nodes.values(), self.layers.values(), self.layer_types.values())
        return [self.default, *(method for each in overrides for method in each)]

    def of(self, name: str, kind: str) -> Method:
        layer = re.search(r"layers\.(\d+)", name)
        of_layer = self.layers.get(int(layer[1])) if layer else None
        return self.nodes.get(name) or of_layer or self.layer_types.get(kind) or self.default
