"""The kernels that stand in for cpu's automatic choice, as if the machine had no better ones."""

from bedplate_cpu.options import CpuOptions

VARIABLES = {}
"""What tells a `bedplate` process the same. It would refuse them on any other device."""


def make_default(option, value):
    CpuOptions.model_fields[option].default = value
    CpuOptions.model_rebuild(force=True)
    assert getattr(CpuOptions(), option) == value
    VARIABLES[f"BEDPLATE_CPU__{option.upper()}"] = value
