"""What kind of processor this is."""

from __future__ import annotations

import itertools
import platform
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from bedplate.plugin import DType

_MACHINE_PREFIXES = {
    "x86": ("x86", "amd64", "i386", "i686"),
    "Arm": ("arm", "aarch64"),
    "PowerPC": ("ppc", "powerpc"),
    "s390x": ("s390",),
    "RISC-V": ("riscv",),
}


@dataclass(frozen=True)
class Architecture:
    """A family of processors."""

    name: str
    refusals: Mapping[DType, str]
    """The dtypes that this processor does not run, each with the reason."""


def find_architecture(
    machine: str = platform.machine(), system: str = sys.platform
) -> Architecture:
    """Name the family of `machine`. An unknown one keeps its name: the portable path runs it."""
    name = next(
        (name for name, starts in _MACHINE_PREFIXES.items() if machine.lower().startswith(starts)),
        machine,
    )
    if name == "Arm" and system == "darwin" and not _apple_chip_has_bf16():
        reason = "this Apple chip has no bfloat16 instructions (FEAT_BF16)"
        return Architecture(name, {"bfloat16": reason})
    return Architecture(name, {})


def processor_name(root: Path = Path("/")) -> str:
    """Return the most specific name that the system has for the processor."""
    return _first_cpu(root).get("model name") or platform.processor() or platform.machine()


def _apple_chip_has_bf16() -> bool:
    # A service's PATH often lacks /usr/sbin.
    command = [shutil.which("sysctl") or "/usr/sbin/sysctl", "-n", "hw.optional.arm.FEAT_BF16"]
    try:
        return subprocess.run(command, capture_output=True, check=False).stdout.strip() == b"1"
    except OSError:
        return False


def _first_cpu(root: Path) -> dict[str, str]:
    """Read one entry only: the kernel makes each on demand, which is slow on a big machine."""
    try:
        with (root / "proc/cpuinfo").open(encoding="utf-8", errors="replace") as lines:
            fields = [line.partition(":") for line in itertools.takewhile(str.strip, lines)]
    except OSError:
        return {}
    return {name.strip(): value.strip() for name, _, value in fields}
