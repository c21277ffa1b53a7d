"""Who may ask."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from sightserve.engines.errors import RequestError
from sightserve.server.errors import response_to

_PUBLIC = re.compile(r"/(|health|docs|openapi\.json|playground/.*)")
# Names that no stranger's name server can point here.
_OWN_HOST = re.compile(
    r"(localhost|.*\.localhost|host\.docker\.internal|[0-9.]+|\[.*\])(:[0-9]+)?", re.IGNORECASE
)


class KeyCheck:
    """Comes before any body is read."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._is_allowed(scope):
            return await self._app(scope, receive, send)
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
        await response_to(RequestError(message, code="invalid_api_key"))(scope, receive, send)

    def _is_allowed(self, scope: Scope) -> bool:
        if scope["method"] in ("GET", "HEAD") and _PUBLIC.fullmatch(scope["path"]):
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode("latin-1"), self._key)


async def refuse_other_sites(request: Request) -> None:
    """A browser sends a form from any page, without the preflight that guards JSON."""
    if request.headers.get("sec-fetch-site") == "same-origin":  # holds even where a proxy rewrites `Host`
        return
    origin = request.headers.get("origin")
    if origin is not None and origin.partition("://")[2] != request.headers.get("host"):
        raise HTTPException(403, "This request is not accepted from pages of other sites.")


async def refuse_borrowed_names(request: Request) -> None:
    """A site that points its own name at loopback could otherwise read what is stored."""
    is_on_loopback = ipaddress.ip_address(request.scope["server"][0]).is_loopback
    if is_on_loopback and not _OWN_HOST.fullmatch(request.headers.get("host", "localhost")):
        raise HTTPException(
            403, "To reach files and batches by this host name, start the server with --api-key."
        )
