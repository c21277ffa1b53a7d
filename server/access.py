"""Who may ask. It is settled before any body is read."""

import base64
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from sightserve.engines.errors import RequestError
from sightserve.server.errors import ErrorResponse
from sightserve.server.exchange import exchange_of
from sightserve.server.keys import Keys

_PUBLIC = re.compile(r"/(|health|playground/.*)")
# A browser cannot send a bearer token for a page, but it can ask for a password.
_DESCRIPTION = ("/docs", "/openapi.json")
# Names that no stranger's name server can point here.
_OWN_HOST = re.compile(r"localhost|.*\.localhost|host\.docker\.internal|[0-9.]+|\[.*\]")


class Gate:
    def __init__(self, app: ASGIApp, keys: Keys, allowed_hosts: tuple[str, ...]) -> None:
        self._app, self._keys = app, keys
        self._allowed_hosts = set(map(_host_name, allowed_hosts))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                self._check(scope, Headers(scope=scope))
            except RequestError as error:
                response = ErrorResponse(error)
                if response.status_code == 401:
                    is_page = scope["path"] in _DESCRIPTION
                    response.headers["www-authenticate"] = 'Basic realm="API key"' if is_page else "Bearer"
                return await response(scope, receive, send)
        await self._app(scope, receive, send)

    def _check(self, scope: Scope, headers: Headers) -> None:
        """No page of another site has the key, so where there is one it settles everything."""
        is_public = scope["method"] in ("GET", "HEAD") and _PUBLIC.fullmatch(scope["path"])
        if not self._keys:
            self._refuse_borrowed_name(scope, headers)
            if not (is_public or scope["path"] in _DESCRIPTION):
                _refuse_other_sites(headers)
        elif not is_public:
            if not (holder := self._keys.holder_of(_key_in(headers, scope["path"]))):
                message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
                raise RequestError(message, code="invalid_api_key")
            exchange = exchange_of(scope)
            exchange.owner, exchange.notes["key"] = holder

    def _refuse_borrowed_name(self, scope: Scope, headers: Headers) -> None:
        """A site that points its own name at loopback would otherwise count as our own."""
        name = _host_name(headers.get("host", "localhost"))
        if is_loopback(scope["server"][0]) and not (_OWN_HOST.fullmatch(name) or name in self._allowed_hosts):
            message = "To reach the server by this host name, start it with --allow-host or --api-key."
            raise RequestError(message, code="host_not_allowed")


def is_loopback(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def _host_name(host: str) -> str:
    return re.sub(r":[0-9]*$", "", host.lower())


def _key_in(headers: Headers, path: str) -> bytes:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return given.encode("latin-1").strip()
    if scheme.lower() != "basic" or path not in _DESCRIPTION:  # a browser repeats a password for any site
        return b""
    try:
        return base64.b64decode(given).partition(b":")[2]
    except ValueError:
        return b""


def _refuse_other_sites(headers: Headers) -> None:
    """A browser sends a form from any page, without the preflight that guards JSON."""
    site, origin = headers.get("sec-fetch-site"), headers.get("origin")
    if site in ("same-origin", "none"):  # holds even where a proxy rewrites `Host`
        return
    if site or (origin is not None and origin.partition("://")[2] != headers.get("host")):
        raise RequestError(
            "This request is not accepted from pages of other sites.", code="cross_site_request"
        )
