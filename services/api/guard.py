"""Who may ask, and how much: tokens, other sites' pages, and the body's size."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .problems import problem
from .settings import MAX_BODY_BYTES, Settings

_OPEN = {"/", "/docs", "/healthz", "/readyz"}
_TOO_LARGE = f"The body is larger than {MAX_BODY_BYTES // 2**20} MiB."
_POLICY = (
    b"default-src 'self'; img-src 'self' blob: data:; style-src 'self' 'unsafe-inline'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"content-security-policy", _POLICY),
]


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _hostname(netloc: str) -> str | None:
    try:
        return urlsplit(f"//{netloc}").hostname
    except ValueError:
        return None


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.app, self.settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        received = 0

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        async def protected(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        await (self._refusal(scope, Headers(scope=scope)) or self.app)(scope, counting, protected)

    def _refusal(self, scope: Scope, headers: Headers) -> Response | None:
        path = scope["path"]
        public = path in _OPEN or path.startswith("/static/")
        if self.settings.token or self.settings.read_token:
            refusal = None if public else self._without_right(scope, headers)
        else:
            refusal = self._from_another_site(headers, public)
        if refusal is None and int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return problem(413, _TOO_LARGE, "LimitError")
        return refusal

    def _without_right(self, scope: Scope, headers: Headers) -> Response | None:
        scheme, _, offered = headers.get("authorization", "").partition(" ")
        writes, reads = (
            token and scheme.lower() == "bearer" and secrets.compare_digest(offered.encode("latin-1"), token.encode())
            for token in (self.settings.token, self.settings.read_token)
        )
        if not (writes or reads):
            message = "Send the service's token as `Authorization: Bearer TOKEN`."
            return problem(401, message, "TokenError", {"WWW-Authenticate": "Bearer"})
        scope["may_write"] = bool(writes)
        return None

    @staticmethod
    def _from_another_site(headers: Headers, public: bool) -> Response | None:
        host = headers.get("host", "localhost")
        # A site can point its own name at 127.0.0.1, and is then same-origin in the browser's eyes.
        if not is_loopback(_hostname(host)):
            return problem(403, "Without a token, this service answers only to localhost.", "OriginError")
        foreign = headers.get("origin", f"http://{host}") != f"http://{host}"
        if not public and (foreign or headers.get("sec-fetch-site", "none") not in ("none", "same-origin")):
            return problem(403, "Another site's page cannot use this service.", "OriginError")
        return None
