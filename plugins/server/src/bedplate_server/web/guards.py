"""Access control: the API keys, and the origins of web pages."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from bedplate_server.api.errors import ApiError
from bedplate_server.api.record import current_record
from bedplate_server.web.keys import Key, digest
from bedplate_server.web.replies import error_reply

_OPEN_PATHS = {"/health", "/livez", "/readyz"}


class AccessMiddleware:
    """ASGI middleware that refuses a request from a foreign origin, or without a fitting key."""

    def __init__(
        self,
        app: ASGIApp,
        keys: Mapping[bytes, Key],
        origins: Collection[str],
        admin_paths: Collection[str],
    ) -> None:
        self._app = app
        self._keys = keys
        self._origins = origins
        self._admin_paths = admin_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._find_refusal(scope)
        app = error_reply(scope["path"], refusal) if refusal else self._app
        await app(scope, receive, send)

    def _find_refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        # A browser posts plain text to any origin without a preflight, so withholding CORS headers
        # would not stop the request from running.
        origin = headers.get("origin")
        if origin is not None and origin not in self._origins and "*" not in self._origins:
            return ApiError(
                f"Pages from {origin[:200]!r} may not use this server. Start it with "
                "--allow-origin to admit them.",
                status=403,
                code="origin_not_allowed",
            )
        if not self._keys or scope["path"] in _OPEN_PATHS:
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        sent = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        found = (self._keys.get(digest(each.strip().encode("latin-1"))) for each in sent)
        if (key := next(filter(None, found), None)) is None:
            return ApiError(
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or as "
                "'x-api-key: KEY'.",
                status=401,
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
        record = current_record()
        record.key, record.tenant = key.origin, key.tenant
        # A route's pattern also matches its path with a newline after it.
        if scope["path"].rstrip() in self._admin_paths and not key.is_admin:
            return ApiError(
                "This route needs the key of --api-key.", status=403, code="admin_key_required"
            )
        return None
