"""What this machine gives the process: memory, cores and a kind of processor.

`root` is the directory that holds `proc` and `sys`, so that tests can describe other machines.
"""

from bedplate_cpu.host.cores import Cores, find_cores
from bedplate_cpu.host.memory import read_memory
from bedplate_cpu.host.processor import Architecture, find_architecture, processor_name

__all__ = [
    "Architecture",
    "Cores",
    "find_architecture",
    "find_cores",
    "processor_name",
    "read_memory",
]
