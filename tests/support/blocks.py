"""Random matrices in GGUF's types, with their values as the `gguf` package decodes them."""

import gguf
import numpy as np
import torch

from bedplate_formats.gguf.blocks import describe

# Where a block has its float16 fields.
_HALVES = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "MXFP4": (),
}
KINDS = sorted(_HALVES)


def random_bytes(name, outputs, inputs, seed=0, size=None):
    """Any bytes are a block, once its scales are finite. `size` is the values' deviation."""
    kind, deviation = gguf.GGMLQuantizationType[name], 0.003
    if size:
        deviation *= size / gguf.dequantize(random_bytes(name, outputs, inputs, seed), kind).std()
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(seed)
    blocks = random.integers(256, size=(outputs, inputs // block_size, block_bytes), dtype=np.uint8)
    for at in _HALVES.get(name, (0,)):
        scales = random.normal(0, deviation, (*blocks.shape[:2], 1)).astype(np.float16)
        blocks[..., at : at + 2] = scales.view(np.uint8)
    if name == "MXFP4":
        blocks[..., 0] = 120 + blocks[..., 0] % 4
    return blocks.reshape(outputs, -1)


def random_matrix(name, outputs, inputs, seed=0):
    """Return a `QuantizedMatrix`, and the values that it should have."""
    kind, rows = gguf.GGMLQuantizationType[name], random_bytes(name, outputs, inputs, seed)
    return describe(kind, rows), torch.from_numpy(gguf.dequantize(rows, kind))
