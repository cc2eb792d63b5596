"""Access control: the API key, and the origins of web pages."""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from bedplate_server.api.errors import ApiError
from bedplate_server.web.replies import error_reply


class AccessMiddleware:
    """ASGI middleware that refuses a request from a foreign origin, or without the API key."""

    def __init__(self, app: ASGIApp, api_key: str | None, origins: Collection[str]) -> None:
        self._app = app
        self._key_digest = _digest(api_key.encode(errors="surrogateescape")) if api_key else None
        self._origins = origins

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
        if self._key_digest is None or scope["path"] == "/health":
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        keys = [key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        digests = [_digest(key.strip().encode("latin-1")) for key in keys]
        if any(hmac.compare_digest(digest, self._key_digest) for digest in digests):
            return None
        return ApiError(
            "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or as "
            "'x-api-key: KEY'.",
            status=401,
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )


def _digest(key: bytes) -> bytes:
    """Hash a key to a fixed length, so that the time to compare it does not reveal its length."""
    return hashlib.sha256(key).digest()
