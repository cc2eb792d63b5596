"""The connector's options, and the addresses that they name."""

from __future__ import annotations

from ipaddress import ip_address
from typing import Any, Literal, NamedTuple

from pydantic import ByteSize, Field, field_validator

from bedplate.plugin import Options

MAX_PORT = 65535


class Address(NamedTuple):
    """Where a producer's rank listens."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Address:
        host, _, port = text.rpartition(":")
        if not (host.strip("[]") and port.isdecimal() and 0 < int(port) <= MAX_PORT):
            raise ValueError(f"{text!r} should be host:port, such as 127.0.0.1:5600")
        return cls(host.strip("[]"), int(port))

    @property
    def is_loopback(self) -> bool:
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class NixlOptions(Options):
    """The `nixl.*` options."""

    port: int | None = Field(
        None, ge=0, le=MAX_PORT, description="Offer prompts on this port, plus each rank's number."
    )
    host: str = Field(
        "127.0.0.1", min_length=1, description="The address to listen on. Use a trusted network."
    )
    peers: tuple[str, ...] = Field(
        (), description="Engines to get prompts from, as host:port, separated by commas."
    )
    buffer_size: ByteSize = Field(
        ByteSize(1 << 30), ge=1, description="Most bytes of prompts that each rank offers."
    )
    timeout_seconds: float = Field(
        5, gt=0, le=3600, description="Longest wait for a peer's answer, or for a few MiB."
    )
    transport: Literal["auto", "tcp"] = Field(
        "auto", description="'auto' is shared memory on loopback, and else the best that UCX has."
    )

    @field_validator("peers", mode="before")
    @classmethod
    def _split_peers(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("peers")
    @classmethod
    def _check_peers(cls, peers: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(str(Address.parse(peer)) for peer in peers)

    def ucx_config(self, address: Address) -> str:
        """Return UCX's settings for serving or reaching an address. Loopback opens no other."""
        if self.transport == "tcp":
            return "TLS=tcp,NET_DEVICES=lo" if address.is_loopback else "TLS=tcp"
        # NIXL asks for transports that notice a peer's death, which shared memory does on request.
        return "MM_ERROR_HANDLING=y" + (",TLS=sm" if address.is_loopback else "")
