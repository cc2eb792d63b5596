from collections.abc import Sequence
from enum import Enum
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Bytes: TypeAlias = NDArray[np.uint8]
_Floats: TypeAlias = NDArray[np.float32]
_Operand: TypeAlias = tuple[int, int, int]
_Norm: TypeAlias = tuple[_Floats, _Floats | None, float]

STRIP: int

class Element(Enum):
    float32 = ...
    bfloat16 = ...
    float16 = ...

class Format(Enum):
    float32 = ...
    bfloat16 = ...
    float16 = ...
    int16 = ...
    int8 = ...
    int4 = ...

class Activation(Enum):
    none = ...
    silu = ...
    gelu = ...
    gelu_tanh = ...
    relu = ...
    sigmoid = ...

class KvKind(Enum):
    strips = ...
    scaled = ...
    latent = ...

def supported_levels() -> list[str]: ...
def cpus_of_places() -> list[int]: ...
def trim_heap() -> None: ...
def matrix_bytes(format: Format, outputs: int, inputs: int, /) -> int: ...
def stack_bytes(format: Format, count: int, outputs: int, inputs: int, /) -> int: ...
def kv_layer_bytes(
    kind: KvKind, element: Element, blocks: int, block_size: int, heads: int, head_size: int, /
) -> int: ...

class Executor:
    def __init__(self, level: str, threads: int, /) -> None: ...
    def adopt_calling_thread(self) -> None: ...
    def thread_ids(self) -> list[int]: ...
    def start_timing(self, most_calls: int, /) -> None: ...
    def stop_timing(self) -> list[tuple[str, int, int]]: ...
    def pack(self, target: Matrix, source: _Bytes, element: Element, /) -> None: ...

class Matrix:
    def __init__(self, format: Format, outputs: int, inputs: int, storage: _Bytes) -> None: ...
    @property
    def storage(self) -> _Bytes: ...

class Stack:
    def __init__(
        self, format: Format, count: int, outputs: int, inputs: int, storage: _Bytes
    ) -> None: ...

class Routing:
    def __init__(
        self,
        top_k: int,
        is_sigmoid: bool,
        normalises: bool,
        scale: float,
        groups: int,
        top_groups: int,
        group_top_k: int,
        /,
    ) -> None: ...

class KvCache:
    def __init__(self, blocks: int, block_size: int, slots: int, /) -> None: ...
    def add_paged(
        self, kind: KvKind, element: Element, heads: int, head_size: int, storage: _Bytes
    ) -> None: ...
    def add_recurrent(
        self,
        element: Element,
        heads: int,
        groups: int,
        key_size: int,
        value_size: int,
        conv_width: int,
        storage: _Bytes,
    ) -> None: ...
    def add_uncached(self) -> None: ...

class Sequences:
    def __init__(
        self,
        cache: KvCache,
        query_lens: Sequence[int],
        cached_lens: Sequence[int],
        block_tables: Sequence[Sequence[int]],
        state_slots: Sequence[int],
        /,
    ) -> None: ...

class Program:
    def embed(self, out: _Operand, ids: int, table: Matrix) -> None: ...
    def linear(
        self,
        out: _Operand,
        x: _Operand,
        matrix: Matrix,
        bias: _Floats | None = None,
        norm: _Norm | None = None,
        activation: Activation = ...,
        gated: bool = False,
        residual: _Operand | None = None,
    ) -> None: ...
    def stacked_linear(self, out: _Operand, x: _Operand, stack: Stack) -> None: ...
    def route(self, out: _Operand, x: _Operand, bias: _Floats | None, rule: Routing) -> None: ...
    def experts(
        self,
        out: _Operand,
        x: _Operand,
        routing: _Operand,
        gate_up: Stack,
        down: Stack,
        activation: Activation,
    ) -> None: ...
    def normalize(self, out: _Operand, x: _Operand, norm: _Norm, groups: int = 1) -> None: ...
    def rotary(
        self, out: _Operand, x: _Operand, positions: int, table: _Floats, head_size: int
    ) -> None: ...
    def attention(
        self,
        out: _Operand,
        query: _Operand,
        key: _Operand,
        value: _Operand,
        layer: int,
        scale: float,
        window: int | None = None,
    ) -> None: ...
    def latent_attention(
        self,
        out: _Operand,
        query: _Operand,
        rope_query: _Operand,
        latent: _Operand,
        rope_key: _Operand,
        layer: int,
        scale: float,
    ) -> None: ...
    def encoder_attention(
        self,
        out: _Operand,
        query: _Operand,
        key: _Operand,
        value: _Operand,
        heads: int,
        scale: float,
    ) -> None: ...
    def convolve(
        self, out: _Operand, x: _Operand, taps: _Floats, activation: Activation, layer: int
    ) -> None: ...
    def recur(
        self,
        out: _Operand,
        query: _Operand,
        key: _Operand,
        value: _Operand,
        interval: _Operand,
        *,
        strength: _Operand | None = None,
        rates: _Floats,
        layer: int,
    ) -> None: ...
    def gate(self, out: _Operand, x: _Operand, gate: _Operand, activation: Activation) -> None: ...
    def scale(self, out: _Operand, x: _Operand, factor: float) -> None: ...
    def activate(self, out: _Operand, x: _Operand, activation: Activation, gated: bool) -> None: ...
    def add(self, out: _Operand, x: _Operand, y: _Operand) -> None: ...
    def select_rows(self, out: _Operand, x: _Operand, rows: int) -> None: ...
    def run(
        self,
        executor: Executor,
        buffers: Sequence[_Floats],
        indices: Sequence[NDArray[np.int64]],
        sequences: Sequences | None,
    ) -> None: ...
