"""Where processes listen, on Linux."""

import ipaddress
from contextlib import suppress
from pathlib import Path

_LISTENING = "0A"


def listening_addresses(pids):
    links = set()
    for pid in pids:
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                links.add(str(descriptor.readlink()))
    tables = [path for name in ("tcp", "tcp6") if (path := Path("/proc/net", name)).exists()]
    rows = [line.split() for path in tables for line in path.read_text().splitlines()[1:]]
    return {_address(r[1]) for r in rows if r[3] == _LISTENING and f"socket:[{r[9]}]" in links}


def _address(field):
    raw = bytes.fromhex(field.partition(":")[0])
    address = ipaddress.ip_address(b"".join(raw[n : n + 4][::-1] for n in range(0, len(raw), 4)))
    return str(getattr(address, "ipv4_mapped", None) or address)
