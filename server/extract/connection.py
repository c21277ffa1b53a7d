"""The way to the server."""

import ipaddress
import socket
import urllib.request

import httpx

from sightserve.server.extract.problems import RunError

CONNECT_SECONDS = 10
# An answer may take any time, so a host that has vanished is noticed by TCP and not by a timeout.
KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)]


def connect(address: str, key: str) -> httpx.AsyncClient:
    """A client whose base is the server's `/v1`."""
    if not (key.isascii() and key.isprintable()):
        raise RunError("The API key has characters that HTTP cannot carry.")
    try:
        url = httpx.URL(address if "://" in address else f"http://{address}")
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
            raise ValueError("it should be like http://127.0.0.1:8000")
        transport = httpx.AsyncHTTPTransport(
            proxy=_proxy_for(url), socket_options=KEEP_ALIVE, limits=httpx.Limits(max_keepalive_connections=0)
        )
    except (httpx.InvalidURL, ValueError, ImportError, OSError) as error:
        raise RunError(f"Cannot use the URL {address}: {str(error).rstrip('.')}.") from error
    root = url.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    return httpx.AsyncClient(
        base_url=url.copy_with(path=f"{root}/v1"),
        headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
        timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
        transport=transport,
    )


def _proxy_for(url: httpx.URL) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or _is_this_machine(url.host) or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
