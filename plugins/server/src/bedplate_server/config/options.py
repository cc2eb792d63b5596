"""The options of a server and of its models, as flags and a config file give them."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field

from bedplate.plugin import Settings

Seconds = Annotated[float, Field(gt=0)]
_Name = Annotated[str, Field(min_length=1, max_length=4096)]
_Names = Annotated[list[_Name], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)]


class Strict(BaseModel):
    """A table whose keys are all known."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ServerOptions(Strict):
    """The flags of `bedplate serve` that are not the engine's."""

    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    api_key: str | None = Field(default=None, repr=False)
    api_keys_file: Path | None = None
    allow_origin: _Names = Field(default_factory=list)
    enable_admin: bool = False
    max_queue: Annotated[int, Field(ge=1)] = 4096
    min_priority: Annotated[int, Field(le=0)] = 0
    timeout_queue: Seconds | None = None
    timeout_request: Seconds = 30
    timeout_send: Seconds = 120
    timeout_keep_alive: Seconds = 120
    stream_heartbeat: Seconds = 5
    log_requests: Literal["text", "json", "off"] = "text"
    memory: Annotated[ByteSize, Field(ge=1 << 20)] | None = None
    lazy: bool = False
    idle_sleep: Seconds | None = None
    max_restarts: Annotated[int, Field(ge=0)] = 5
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    ssl_keyfile_password: str | None = Field(default=None, repr=False)
    ssl_ca_certs: Path | None = None
    ssl_cert_reqs: Annotated[int, Field(ge=0, le=2)] = 0
    ssl_ciphers: str | None = None


class EngineTable(Strict):
    """Arguments for engines: at the top of a file for every model, or for one."""

    settings: Settings = Field(default_factory=Settings.model_construct)
    options: dict[str, Any] = Field(default_factory=dict)


class ModelTable(EngineTable):
    """One of a file's `models`."""

    model: _Name
    names: _Names = Field(default_factory=list)
    adapters: dict[_Name, _Name] = Field(default_factory=dict)
    lazy: bool | None = None
    idle_sleep: Seconds | None = None


class ConfigFile(ServerOptions, EngineTable):
    """A whole config file."""

    models: list[ModelTable] = Field(default_factory=list, max_length=256)
