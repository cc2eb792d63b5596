"""The `bedplate serve` command."""

from __future__ import annotations

import asyncio
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from bedplate.cli import EngineFlags
from bedplate_server.arguments import ServedNames
from bedplate_server.config.merge import configure
from bedplate_server.config.options import ServerOptions
from bedplate_server.hosting.heap import limit_arenas
from bedplate_server.web.keys import KEY_VARIABLE, read_keys
from bedplate_server.web.listener import allow_many_connections, is_loopback, listen
from bedplate_server.web.replies import log
from bedplate_server.web.server import Server
from bedplate_server.web.tls import make_tls_context


def _flag(name: str, metavar: str | None, meaning: str) -> Any:
    return typer.Option(f"--{name}", metavar=metavar, help=meaning)


_DEFAULT = ServerOptions()
_MODELS = typer.Argument(
    metavar="MODEL...", help="Names on the Hugging Face hub, folders or files."
)
_CONFIG = _flag("config", "FILE", "TOML or YAML with the models and any of these flags.")
_HOST = _flag("host", "ADDRESS", "The address to listen on.")
_PORT = _flag("port", "N", "0 takes a free port.")
_API_KEY = _flag(
    "api-key", "KEY", f"Require this key, but not of probes. Default: ${KEY_VARIABLE}."
)
_API_KEYS = _flag("api-keys-file", "FILE", "Keys, one on a line. Each has its own prefix cache.")
_ORIGINS = _flag(
    "allow-origin",
    "ORIGIN",
    "Admit web pages from here, such as http://localhost:3000. Repeat it for several.",
)
_ADMIN = _flag("enable-admin", None, "Add routes for sleep, swap, adapters and profiling.")
_MAX_QUEUE = _flag("max-queue", "N", "Most sequences that run, wait or are being sent.")
_PRIORITY = _flag("min-priority", "N", "The lowest, and so most urgent, priority of a request.")
_QUEUE = _flag("timeout-queue", "SECONDS", "Longest wait for a request to start. Default: none.")
_REQUEST = _flag("timeout-request", "SECONDS", "Longest wait for headers, or for a stalled body.")
_SEND = _flag("timeout-send", "SECONDS", "Longest wait for a client to read more of its reply.")
_KEEP_ALIVE = _flag(
    "timeout-keep-alive",
    "SECONDS",
    "How long an idle connection stays open. Keep it above a proxy's own.",
)
_HEARTBEAT = _flag("stream-heartbeat", "SECONDS", "A stream that is this silent sends a comment.")
_LOG = _flag("log-requests", "FORM", "A line on stderr for each request: text, json or off.")
_MEMORY = _flag("memory", "SIZE", "The budget of all models. Default: what one could have.")
_LAZY = typer.Option("--lazy/--no-lazy", help="Load a model on its first request.")
_IDLE = _flag("idle-sleep", "SECONDS", "A model that is idle this long frees its memory.")
_RESTARTS = _flag("max-restarts", "N", "How often in a row a lost worker is started again.")
_CERTIFICATE = _flag("ssl-certfile", "FILE", "Speak TLS, with this certificate.")
_PRIVATE_KEY = _flag("ssl-keyfile", "FILE", "Its private key.")
_PASSWORD = _flag("ssl-keyfile-password", "TEXT", "The private key's password.")
_AUTHORITIES = _flag("ssl-ca-certs", "FILE", "The authorities of clients' certificates.")
_CLIENTS = _flag("ssl-cert-reqs", "N", "A client's certificate is 0 ignored, 1 optional, 2 needed.")
_CIPHERS = _flag("ssl-ciphers", "TEXT", "OpenSSL's list of ciphers.")


def serve(
    context: typer.Context,
    flags: EngineFlags,
    model: Annotated[list[str] | None, _MODELS] = None,
    config: Annotated[Path | None, _CONFIG] = None,
    names: ServedNames = None,
    host: Annotated[str, _HOST] = _DEFAULT.host,
    port: Annotated[int, _PORT] = _DEFAULT.port,
    api_key: Annotated[str | None, _API_KEY] = None,
    api_keys_file: Annotated[Path | None, _API_KEYS] = None,
    allow_origin: Annotated[list[str] | None, _ORIGINS] = None,
    enable_admin: Annotated[bool, _ADMIN] = False,
    max_queue: Annotated[int, _MAX_QUEUE] = _DEFAULT.max_queue,
    min_priority: Annotated[int, _PRIORITY] = _DEFAULT.min_priority,
    timeout_queue: Annotated[float | None, _QUEUE] = None,
    timeout_request: Annotated[float, _REQUEST] = _DEFAULT.timeout_request,
    timeout_send: Annotated[float, _SEND] = _DEFAULT.timeout_send,
    timeout_keep_alive: Annotated[float, _KEEP_ALIVE] = _DEFAULT.timeout_keep_alive,
    stream_heartbeat: Annotated[float, _HEARTBEAT] = _DEFAULT.stream_heartbeat,
    log_requests: Annotated[str, _LOG] = _DEFAULT.log_requests,
    memory: Annotated[str | None, _MEMORY] = None,
    lazy: Annotated[bool, _LAZY] = False,
    idle_sleep: Annotated[float | None, _IDLE] = None,
    max_restarts: Annotated[int, _RESTARTS] = _DEFAULT.max_restarts,
    ssl_certfile: Annotated[Path | None, _CERTIFICATE] = None,
    ssl_keyfile: Annotated[Path | None, _PRIVATE_KEY] = None,
    ssl_keyfile_password: Annotated[str | None, _PASSWORD] = None,
    ssl_ca_certs: Annotated[Path | None, _AUTHORITIES] = None,
    ssl_cert_reqs: Annotated[int, _CLIENTS] = _DEFAULT.ssl_cert_reqs,
    ssl_ciphers: Annotated[str | None, _CIPHERS] = None,
) -> None:
    """Serve one model or several over HTTP, with OpenAI's and Anthropic's APIs."""
    # Only a flag that was typed beats the file, so these come from the context.
    sources = {name: context.get_parameter_source(name) for name in ServerOptions.model_fields}
    typed = {k: context.params[k] for k, v in sources.items() if v and v.name == "COMMANDLINE"}
    options, entries = configure(model or (), names or (), config, typed, flags)
    keys, tls = read_keys(options), make_tls_context(options)
    allow_many_connections()
    limit_arenas()
    # A vendor's SDK prints as it starts.
    with listen(options.host, options.port) as listener, redirect_stdout(sys.stderr):
        if not (keys or is_loopback(listener)):
            log.warning(
                f"Anyone who can reach {options.host} can use this server. Consider --api-key."
            )

        async def run() -> int | None:
            return await Server(entries, options, keys, tls).run_on(listener)

        ending_signal = asyncio.run(run())
    if ending_signal == signal.SIGINT:
        raise KeyboardInterrupt
