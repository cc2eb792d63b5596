"""The CPU plugin's ops and cache, without an engine around them."""

import torch

from bedplate.plugin import Config, ModelSpec, Placement, Settings, Weight, WeightSpec
from bedplate.reference.ops import ReferenceOps
from bedplate_cpu.device import CpuDevice
from bedplate_cpu.eager import CpuOps
from bedplate_cpu.options import CpuOptions

QUANTIZATIONS = {"int8": "int8", "int6": "int6", "int5": "int4", "int4": "int4"}


def make_config(layers=(), options=None, **settings):
    spec = ModelSpec(
        architecture="Test",
        dtype="float32",
        vocab_size=8,
        hidden_size=8,
        intermediate_size=8,
        max_positions=4096,
        layers=tuple(layers),
        norm_eps=1e-5,
        activation="silu",
    )
    plugin_options = {"cpu": options or CpuOptions()}
    return Config(model=spec, settings=Settings(**settings), plugin_options=plugin_options)


def make_ops(level, dtype="float32", arithmetic="float32", threads=2):
    """`arithmetic` may also be a format of 4 to 8 bits, which `packed` then gives."""
    quantization = QUANTIZATIONS.get(arithmetic)
    name = "layers.0.gate_up" if arithmetic == "int4" else "weight"
    arithmetic = "auto" if quantization else arithmetic
    options = CpuOptions(kernels=level, arithmetic=arithmetic, threads=threads, bind_threads=False)
    config = make_config(options=options, dtype=dtype, quantization=quantization)
    threads_before = torch.get_num_threads()
    device = CpuDevice(options, Placement())
    torch.set_num_threads(threads_before)  # An engine has a thread of its own for this.
    ops = CpuOps(ReferenceOps("cpu", config), config, device)
    ops.weight_name = name
    return ops


def packed(ops, role, tensor):
    spec = WeightSpec(
        name=getattr(ops, "weight_name", "weight"), role=role, shape=tuple(tensor.shape)
    )
    return Weight(spec=spec, data=ops.pack(spec, tensor))


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape)))
