"""Makes the TLS context from the flags, which have uvicorn's names and meanings."""

from __future__ import annotations

import ssl

from uvicorn.config import create_ssl_context

from bedplate import SettingsError
from bedplate_server.config.options import ServerOptions


def make_tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    """Return None for plain HTTP."""
    given = [name for name, value in options if name.startswith("ssl_") and value]
    if not given:
        return None
    if not options.ssl_certfile:
        flag = given[0].replace("_", "-")
        raise SettingsError(f"--{flag} needs --ssl-certfile. Give that too.")
    paths = options.ssl_certfile, options.ssl_keyfile, options.ssl_ca_certs
    try:
        return create_ssl_context(
            options.ssl_certfile,
            options.ssl_keyfile,
            options.ssl_keyfile_password,
            ssl.PROTOCOL_TLS_SERVER,
            options.ssl_cert_reqs,
            options.ssl_ca_certs,
            options.ssl_ciphers,
        )
    except OSError as error:
        raise SettingsError(
            f"Cannot set up TLS from {' and '.join(str(path) for path in paths if path)}: "
            f"{error.strerror or error}. Check that they are PEM files which belong together, and "
            "any password and ciphers."
        ) from None
