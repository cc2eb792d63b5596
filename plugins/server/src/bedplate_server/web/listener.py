"""The listening socket, which is bound before the model loads, and the limit on open files."""

from __future__ import annotations

import errno
import ipaddress
import resource
import socket
from contextlib import suppress
from pathlib import Path

from bedplate import SettingsError

_BACKLOG = 4096
_MAX_SPARE_FILES = 256


def listen(host: str, port: int) -> socket.socket:
    """Bind and listen, preferring IPv4 if the host has several addresses."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SettingsError(
                f"Port {port} on {host} is in use. Stop what holds it, or choose another --port."
            ) from None
        raise SettingsError(
            f"Cannot listen on {host!r}, port {port}: {error}. Check --host and --port."
        ) from None
    # Connections inherit this. Without it, each token waits for the previous one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def url_of(listener: socket.socket, scheme: str) -> str:
    host, port, *_ = listener.getsockname()
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def allow_many_connections() -> None:
    """Raise the soft limit on open files, since the usual 1,024 is less than the queue holds."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def count_possible_connections() -> int:
    """Return the connection limit, leaving spare files for grammar trials and model swaps."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = len(list(Path("/dev/fd").iterdir()))
    free = (1 << 20 if limit == resource.RLIM_INFINITY else limit) - in_use
    return max(free - min(free // 2, _MAX_SPARE_FILES), 2)
