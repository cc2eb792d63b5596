"""Parts for writing a model: config readers, weight lists, blocks and the decoder.

Importing it does not import torch. Only the names exported here are public.
"""

from bedplate.modeling.config import (
    MAX_LAYERS,
    read_activation,
    read_architecture,
    read_decoder_spec,
    read_dtype,
    read_labels,
    refuse_unimplemented,
)
from bedplate.modeling.decoder import Decoder, DecoderLayer
from bedplate.modeling.fields import Fields, read_json, read_json_value
from bedplate.modeling.headers import read_arrays, read_index, read_safetensors
from bedplate.modeling.layers import (
    Attention,
    Experts,
    GatedMlp,
    LayerContext,
    LayerNorm,
    Linear,
    RmsNorm,
)
from bedplate.modeling.rope import read_rope, rotary_table_specs
from bedplate.modeling.weights import WeightList

__all__ = [
    "MAX_LAYERS",
    "Attention",
    "Decoder",
    "DecoderLayer",
    "Experts",
    "Fields",
    "GatedMlp",
    "LayerContext",
    "LayerNorm",
    "Linear",
    "RmsNorm",
    "WeightList",
    "read_activation",
    "read_architecture",
    "read_arrays",
    "read_decoder_spec",
    "read_dtype",
    "read_index",
    "read_json",
    "read_json_value",
    "read_labels",
    "read_rope",
    "read_safetensors",
    "refuse_unimplemented",
    "rotary_table_specs",
]
