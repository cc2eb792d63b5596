"""The slots of LoRA adapters, in the kernels' form.

A fused matrix's `up` is zero outside a block for each part, and a low rank leaves rows unused.
So each strip keeps only the band of inputs that it needs, and an adapter costs what it has.
"""

from __future__ import annotations

from itertools import groupby

import numpy as np
from torch import Tensor

from bedplate.plugin import WeightSpec
from bedplate_cpu._native import STRIP, Element, Slots

SLOT_ROLES = ("adapter_down", "adapter_up")

# A matrix's largest value is scaled to this exponent, so that float16 holds its small ones too.
_TOP_EXPONENT = 15


def allocate_slots(spec: WeightSpec, dtype: str) -> Slots:
    count, rank, size = spec.shape
    outputs, inputs = (rank, size) if spec.role == "adapter_down" else (size, rank)
    return Slots(Element.float32 if dtype == "float32" else Element.float16, count, outputs, inputs)


def write_slot(slots: Slots, spec: WeightSpec, slot: int, matrix: Tensor) -> None:
    values = matrix.numpy() if spec.role == "adapter_down" else matrix.numpy().T
    strips = np.pad(values, ((0, -len(values) % STRIP), (0, 0))).reshape(-1, STRIP, values.shape[1])
    is_used = (strips != 0).any(axis=1)
    firsts = is_used.argmax(axis=1)
    counts = (is_used.shape[1] - is_used[:, ::-1].argmax(axis=1) - firsts) * is_used.any(axis=1)
    shift = max(int(np.frexp(np.abs(values).max())[1]) - _TOP_EXPONENT, -100)
    bands, parts, start = [], [], 0
    for (first, count), members in groupby(zip(firsts.tolist(), counts.tolist(), strict=True)):
        size = len(list(members))
        bands.append((size, first, count))
        parts.append(strips[start : start + size, :, first : first + count].swapaxes(1, 2).ravel())
        start += size
    scaled = (np.concatenate(parts) * 2.0**-shift).astype(slots.element.name)
    slots.write(slot + 1, bands, scaled.view(np.uint8), 2.0**shift)
