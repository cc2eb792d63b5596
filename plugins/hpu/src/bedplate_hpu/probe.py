"""Finding cards and the SDK, without importing torch or the SDK."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from bedplate.plugin import Probe

INSTALL_ADVICE = (
    "Use one of Intel's Gaudi Docker images, or install the Gaudi software with "
    "habanalabs-installer.sh."
)


def probe(accelerators: Path = Path("/sys/class/accel")) -> Probe:
    cards = Counter(_read_card_types(accelerators))
    if not cards:
        return Probe(
            present=False,
            detail=f"no Gaudi card is listed in {accelerators}. If the machine has one, load the "
            "habanalabs driver and check it with hl-smi. Without one, add --simulate.",
        )
    found = ", ".join(f"{count} × {name}" for name, count in sorted(cards.items()))
    if not _has_sdk():
        return Probe(
            present=False,
            detail=f"found {found}, but habana_frameworks.torch is missing. {INSTALL_ADVICE}",
        )
    return Probe(present=True, detail=found)


def _read_card_types(accelerators: Path) -> list[str]:
    types = []
    for path in accelerators.glob("accel*/device/device_type"):
        with suppress(OSError):  # Other vendors' accelerators are listed here too.
            types.append(path.read_text(errors="replace").strip())
    return [name for name in types if name.startswith("GAUDI")]


def _has_sdk() -> bool:
    # Asking for the dotted name would import the parent, which can also be there alone.
    parent = find_spec("habana_frameworks")
    folders = list(parent.submodule_search_locations or ()) if parent else []
    return bool(folders and PathFinder.find_spec("torch", folders))
