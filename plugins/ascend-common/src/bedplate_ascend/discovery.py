"""What Ascend hardware and software this machine has, found without importing torch."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from bedplate.plugin import Probe

PCI_ID_OF_310P = 0xD500
INSTALL_ADVICE = (
    "Install the driver, CANN and NNAL, then the CPU build of torch, and the torch-npu of the "
    "same version."
)

_HUAWEI = 0x19E5
_ACCELERATOR_CLASS = 0x12


@dataclass(frozen=True)
class Hardware:
    chips: int
    pci_ids: frozenset[int]
    """Empty on a board that shares the host's memory."""


def find_hardware(root: Path = Path("/")) -> Hardware:
    has_driver = (root / "dev/davinci_manager").exists()
    chips = len(list(root.glob("dev/davinci[0-9]*"))) if has_driver else 0
    pci_ids = set()
    for folder in root.glob("sys/bus/pci/devices/*") if chips else ():
        with suppress(OSError, ValueError):
            vendor, kind, device = (
                int((folder / name).read_text(), 16) for name in ("vendor", "class", "device")
            )
            # Huawei also makes the bridges and network cards of these servers.
            if vendor == _HUAWEI and kind >> 16 == _ACCELERATOR_CLASS:
                pci_ids.add(device)
    return Hardware(chips, frozenset(pci_ids))


def probe_chips(hardware: Hardware, wrong_kind: str | None, priority: int = 100) -> Probe:
    """`wrong_kind` says why the chips that are here are another device's, if they are."""
    found = f"{hardware.chips} Ascend chip{'s' * (hardware.chips > 1)}"
    if not hardware.chips:
        problem = (
            "no Ascend chip is listed in /dev. If the machine has one, load its driver and check "
            "it with npu-smi. Without one, add --simulate."
        )
    elif wrong_kind:
        problem = wrong_kind
    elif not find_spec("torch_npu"):
        problem = f"found {found}, but torch_npu is missing. {INSTALL_ADVICE}"
    else:
        return Probe(present=True, detail=found, priority=priority)
    return Probe(present=False, detail=problem)
