"""Fetches a URL. Each hop's name is resolved once, and the connection goes to an address that was checked."""

import asyncio
import base64
import functools
import socket
import ssl
import zlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from importlib.metadata import version
from pathlib import Path
from urllib.request import url2pathname

import httpx

from sightserve.engines.errors import RequestError
from sightserve.server.settings import Settings
from sightserve.server.urls.addresses import is_public

MAX_BYTES = 128 << 20
MAX_REDIRECTS = 5
SECONDS, CONNECT_SECONDS = 30, 5
PORTS = {"http": 80, "https": 443}
HEADERS = {
    "user-agent": f"Sightserve/{version('sightserve')}",
    "accept": "image/*, application/pdf, */*;q=0.5",
    "accept-encoding": "identity",
}

Charge = Callable[[int], None]  # is told of bytes as they come, and may refuse them
Resolver = Callable[[str], Awaitable[list[str]]]

_lookups = ThreadPoolExecutor(32)  # a slow name server must not take the threads that all requests need


async def look_up(host: str) -> list[str]:
    call = functools.partial(socket.getaddrinfo, host.encode(), None, type=socket.SOCK_STREAM)
    try:
        return [str(entry[4][0]) for entry in await asyncio.wrap_future(_lookups.submit(call))]
    except OSError:
        return []


class Fetcher:
    def __init__(
        self,
        settings: Settings,
        resolve: Resolver = look_up,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._settings, self._resolve, self._transport = settings, resolve, transport
        self._allowed_hosts = {host.lower() for host in settings.allow_url_host}

    async def fetch(self, text: str, charge: Charge) -> bytes:
        if self._settings.no_urls:
            raise _refusal("This server fetches no URLs. Send the file inline, as 'data:TYPE;base64,...'.")
        url = _parse(text.strip())
        if url.scheme == "file":
            charge(len(data := await asyncio.to_thread(self._read_file, url)))
            return data
        try:
            async with asyncio.timeout(SECONDS):
                return await self._follow(url, charge)
        except TimeoutError as error:
            raise _failure(f"it took more than {SECONDS} seconds") from error
        except (httpx.HTTPError, OSError) as error:
            raise _failure("the connection broke off") from error
        except zlib.error as error:
            raise _failure("it is not packed as its server says") from error

    async def _follow(self, url: httpx.URL, charge: Charge) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            async with aclosing(await self._get(url)) as response:
                if response.status_code == 200:
                    return await _content(response, charge)
                if not response.has_redirect_location:
                    raise _failure(f"its server answered with status {response.status_code}")
                url = _parse(response.headers["location"], base=url)
        raise _failure(f"it redirects more than {MAX_REDIRECTS} times")

    async def _get(self, url: httpx.URL) -> httpx.Response:
        """Straight through a transport: a client would add cookies, and a proxy would resolve names anew."""
        addresses, headers = await self._addresses(url), HEADERS | {"host": url.netloc.decode()}
        if url.userinfo:
            headers["authorization"] = (
                f"Basic {base64.b64encode(f'{url.username}:{url.password}'.encode()).decode()}"
            )
        # No connection is kept, since another name at the same address would skip its certificate's check.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._transport = self._transport or httpx.AsyncHTTPTransport(limits=limits)
        extensions = {"sni_hostname": url.raw_host.decode(), "timeout": {"connect": CONNECT_SECONDS}}
        reason = "its host cannot be reached"
        for address in addresses:
            request = httpx.Request(
                "GET", url.copy_with(host=address), headers=headers, extensions=extensions
            )
            try:
                return await self._transport.handle_async_request(request)
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                reason = "its host's certificate is not valid" if _is_distrust(error) else reason
        raise _failure(reason)

    async def _addresses(self, url: httpx.URL) -> list[str]:
        if url.scheme not in PORTS or not url.raw_host or not 0 < (url.port or 1) < 1 << 16:
            raise _refusal("Give an http or https URL, or the file inline as 'data:TYPE;base64,...'.")
        host = url.raw_host.decode()
        name = f"[{host}]" if ":" in host else host
        is_allowed = self._allowed_hosts & {host, name, f"{name}:{url.port or PORTS[url.scheme]}"}
        addresses = await self._resolve(host)
        # One answer for both cases, so that nobody can map a private network's names through us.
        if not addresses or not (is_allowed or all(map(is_public, addresses))):
            raise _refusal(
                f"The host '{host[:100]}' is unknown, or is not on the public internet. "
                "A private host has to be named in --allow-url-host."
            )
        return list(dict.fromkeys(addresses))

    def _read_file(self, url: httpx.URL) -> bytes:
        folders = [folder.resolve() for folder in self._settings.allow_url_folder]
        with suppress(OSError, ValueError, RuntimeError):
            if folders and url.raw_host in (b"", b"localhost"):
                path = Path(url2pathname(url.raw_path.decode())).resolve()
                if any(map(path.is_relative_to, folders)) and path.is_file():
                    _check_size(path.stat().st_size)
                    return path.read_bytes()
        raise _refusal(
            "Local paths are read only within --allow-url-folder. Send the file inline, or upload it."
        )


def _parse(text: str, base: httpx.URL | None = None) -> httpx.URL:
    try:
        url = base.join(text) if base else httpx.URL(text)
        return url.copy_with(host=url.raw_host.decode())  # httpx finds some faults only on a second look
    except (httpx.InvalidURL, ValueError) as error:
        raise _refusal("The URL is not valid. A file inline starts 'data:TYPE;base64,'.") from error


async def _content(response: httpx.Response, charge: Charge) -> bytes:
    if (promised := response.headers.get("content-length", "")).isdecimal():
        _check_size(int(promised))
    # Object stores send a file packed if it was stored so. httpx would unpack it without bound.
    is_packed = response.headers.get("content-encoding", "").lower() in ("gzip", "x-gzip", "deflate")
    unpacker, data = zlib.decompressobj(zlib.MAX_WBITS | 32), bytearray()
    async for chunk in response.aiter_raw():
        _check_size(response.num_bytes_downloaded)
        if is_packed:
            chunk = await asyncio.to_thread(unpacker.decompress, chunk, MAX_BYTES + 1 - len(data))
        _check_size(len(data) + len(chunk))
        charge(len(chunk))
        data += chunk
        if unpacker.unused_data:  # zlib would copy all that follows the end anew for each chunk
            break
    if is_packed and (unpacker.unused_data or not unpacker.eof):
        raise zlib.error
    return bytes(data)


def _is_distrust(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return bool(error)


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BYTES:
        raise RequestError(f"The file at the URL is over {MAX_BYTES >> 20} MB.", code="image_file_too_large")


def _refusal(message: str) -> RequestError:
    return RequestError(message, code="invalid_image_url")


def _failure(reason: str) -> RequestError:
    return RequestError(f"The URL could not be fetched: {reason}.", code="failed_to_download_image")
