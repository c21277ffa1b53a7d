"""Pictures by URL. Only mocks on loopback get a packet: any other address meets `Network`, which is fake."""

import asyncio
import gzip
import ssl
import subprocess
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import openai
import pytest
from batching import CHAT, ended, ids, line, submit
from pdfs import drawn, filled, saved
from puppet import Puppet
from recording import video
from serving import file, file_bytes, image, noise

from sightserve.engines.errors import RequestError
from sightserve.server.generation import reading
from sightserve.server.settings import Settings
from sightserve.server.urls import fetching
from sightserve.server.urls.fetching import Fetcher

REFUSED, FAILED, TOO_LARGE = "invalid_image_url", "failed_to_download_image", "image_file_too_large"
PUBLIC, PUBLIC_6 = "93.184.216.34", "2606:2800:220:1::1"
NAMES = {"a.test": [PUBLIC], "b.test": [PUBLIC_6], "nas.test": ["10.0.0.5"], "gone.test": []}
PICTURE, PDF = file_bytes(noise(40, 30)), saved(drawn(filled(1, 0, 0), filled(0, 0, 1), size=(60, 80)))
CLIP = video(tenths=range(3))


class Network(httpx.AsyncBaseTransport):
    """Gives the replies in turn, and then 'ok'. A name that it does not know stands for itself."""

    def __init__(self, *replies, names=NAMES):
        self._replies, self._names, self.requests, self.lookups = list(replies), names, [], []

    async def resolve(self, host):
        self.lookups.append(host)
        return self._names.get(host, [host])

    async def handle_async_request(self, request):
        self.requests.append(request)
        if isinstance(answer := self._replies.pop(0) if self._replies else reply(b"ok"), Exception):
            raise answer
        return answer

    @property
    def addresses(self):
        return [request.url.host for request in self.requests]

    def fetch(self, url, charge=lambda _: None, **settings):
        return asyncio.run(Fetcher(Settings(**settings), self.resolve, self).fetch(url, charge))

    def error(self, url, **settings):
        with pytest.raises(RequestError) as caught:
            self.fetch(url, **settings)
        return caught.value


def reply(*chunks, status=200, **headers):
    """A number among the chunks is a pause in seconds, and an exception is raised."""

    async def body():
        for chunk in chunks:
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk if isinstance(chunk, bytes) else await asyncio.sleep(chunk, b"")

    return httpx.Response(
        status, headers={k.replace("_", "-"): v for k, v in headers.items()}, content=body()
    )


def redirect(location, status=302, **headers):
    return reply(status=status, location=location, **headers)


@pytest.mark.parametrize("address", [PUBLIC, PUBLIC_6, f"64:ff9b::{PUBLIC}"])
def test_the_connection_goes_to_the_address_that_was_checked(address):
    network = Network(names={"xn--bcher-kva.test": [address]})
    assert network.fetch(" HTTPS://Bücher.test:8443/a b.png?sig=x%2Fy#top\n") == b"ok"
    (request,) = network.requests
    assert (request.url.host, request.url.port) == (address, 8443)
    assert request.url.raw_path == b"/a%20b.png?sig=x%2Fy"
    assert request.headers["host"] == "xn--bcher-kva.test:8443"
    assert network.lookups == [request.extensions["sni_hostname"]] == ["xn--bcher-kva.test"]


@pytest.mark.parametrize(
    "address",
    """
    127.0.0.1 127.8.8.8 0.0.0.0 10.0.0.5 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 168.63.129.16
    192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00:ec2::254 fec0::1 ff0e::1 ::10.0.0.5
    ::ffff:127.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:7f00:1:: 2001:0:1::1""".split(),
)
def test_an_address_that_is_not_public_gets_no_connection(address):
    literal = f"http://[{address}]/" if ":" in address else f"http://{address}/"
    for url in (literal, "http://only.test/", "http://mixed.test/"):
        names = NAMES | {"only.test": [address], "mixed.test": [PUBLIC, address]}
        direct, led_on = Network(names=names), Network(redirect(url), names=names)
        assert (direct.error(url).code, direct.addresses) == (REFUSED, [])
        assert (led_on.error("http://a.test/").code, led_on.addresses) == (REFUSED, [PUBLIC])


def test_a_name_that_turns_private_between_hops_is_refused():
    class Rebinding(Network):
        async def resolve(self, host):
            return ["127.0.0.1" if self.requests else PUBLIC]

    network = Rebinding(redirect("/again"))
    assert (network.error("http://a.test/").code, network.addresses) == (REFUSED, [PUBLIC])


def test_a_private_name_cannot_be_told_from_an_unknown_one():
    private, unknown = (str(Network().error(f"http://{name}.test/")) for name in ("nas", "gone"))
    assert private.replace("nas", "gone") == unknown


@pytest.mark.parametrize(
    ("allowed", "url", "other"),
    [
        ("NAS.test", "http://nas.test:81/", "http://10.0.0.5:81/"),
        ("nas.test:443", "https://nas.test/", "http://nas.test/"),
        ("x.test, 10.0.0.5:81", "http://10.0.0.5:81/", "http://10.0.0.5:82/"),
        ("fd00::1", "http://[fd00::1]:81/", "http://[fd00::2]:81/"),
        ("[fd00::1]:81", "http://[fd00::1]:81/", "http://[fd00::1]/"),
        ("nas.test", "http://nas.test/", "http://nas.test@10.0.0.6/"),
    ],
)
def test_the_operator_allows_a_host_and_no_other(allowed, url, other):
    assert Network().fetch(url, allow_url_host=allowed) == b"ok"
    network = Network(redirect(other))
    assert (network.error(url, allow_url_host=allowed).code, len(network.requests)) == (REFUSED, 1)


@pytest.mark.parametrize(
    "url",
    [
        *"ftp://a.test/ gopher://a.test/ data:,a http:///a http://[::x]/ http://a.test:x/ http://a.test:65536/".split(),
        *("", "a.png", "/a.png", "//a.test/", "http://a.test/\r\nx: y", "http://[fe80::1%é]/"),
        pytest.param("http://a.test/" + "é" * 20_000, id="too long once escaped"),
    ],
)
def test_what_is_no_web_address(url):
    network = Network()
    assert (network.error(url).code, network.requests) == (REFUSED, [])


def test_no_urls_looks_nothing_up():
    network = Network()
    assert (network.error("http://a.test/", no_urls=True).code, network.lookups) == (REFUSED, [])


def test_local_files_are_read_only_within_allowed_folders(tmp_path, monkeypatch):
    for name in ("open", "open-not"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a é.png").write_bytes(b"file")
    folder, charged = tmp_path / "open", []
    inside, outside = folder / "a é.png", tmp_path / "open-not" / "a é.png"
    (folder / "link").symlink_to(outside)
    allowing, url = {"allow_url_folder": [folder]}, inside.as_uri()
    assert (Network().fetch(url, charged.append, **allowing), charged) == (b"file", [4])
    assert Network().error(url).code == REFUSED
    assert Network(redirect(url)).error("http://a.test/", **allowing).code == REFUSED
    tails = ("", "/link", "/missing", "/%00", "/../open-not/a é.png", "/%2e%2e/open-not/a é.png")
    for other in (outside.as_uri(), f"file://a.test{inside}", *(folder.as_uri() + tail for tail in tails)):
        assert Network().error(other, **allowing).code == REFUSED
    monkeypatch.setattr(fetching, "MAX_BYTES", 3)
    assert Network().error(url, **allowing).code == TOO_LARGE


def test_five_redirects_are_followed_and_no_more():
    def hops():
        return [redirect("next/", status) for status in (301, 302, 303, 307, 308)]

    network = Network(*hops())
    assert (network.fetch("http://a.test/"), network.requests[-1].url.path) == (b"ok", "/" + "next/" * 5)
    assert Network(*hops(), redirect("/")).error("http://a.test/").code == FAILED


def test_a_password_stays_with_its_host_and_no_cookie_is_kept():
    network = Network(redirect("/b", set_cookie="a=b"), redirect("//b.test/"))
    network.fetch("http://me:p%40ss@a.test/")
    sent = [
        (request.headers.get("authorization"), request.headers.get("cookie")) for request in network.requests
    ]
    assert sent == [("Basic bWU6cEBzcw==", None)] * 2 + [(None, None)]


def test_the_next_address_is_tried():
    network = Network(httpx.ConnectError(""), names={"a.test": [PUBLIC_6, PUBLIC_6, PUBLIC]})
    assert (network.fetch("http://a.test/"), network.addresses) == (b"ok", [PUBLIC_6, PUBLIC])


@pytest.mark.parametrize(
    ("answer", "clue"),
    [
        (reply(b"inner words", status=404), "status 404"),
        (reply(status=302), "status 302"),
        (httpx.ConnectTimeout("inner words"), "cannot be reached"),
        (reply(b"half", httpx.RemoteProtocolError("inner words")), "broke off"),
        (reply(b"plain", content_encoding="gzip"), "not packed"),
        (reply(gzip.compress(PICTURE)[:-20], content_encoding="gzip"), "not packed"),
        (
            reply(gzip.compress(b"a"), b"more", AssertionError("read on"), content_encoding="gzip"),
            "not packed",
        ),
    ],
)
def test_failures_are_told_in_our_own_words(answer, clue):
    error = Network(answer).error("http://a.test/")
    assert error.code == FAILED and clue in str(error) and "inner" not in str(error)


def test_a_trickle_runs_out_of_time(monkeypatch):
    monkeypatch.setattr(fetching, "SECONDS", 0.05)
    error = Network(reply(*[b"a", 0.01] * 100)).error("http://a.test/")
    assert error.code == FAILED and "seconds" in str(error)


@pytest.mark.parametrize(
    ("name", "pack"), [("identity", bytes), ("GZIP", gzip.compress), ("deflate", zlib.compress)]
)
def test_bytes_are_counted_and_capped_as_unpacked(monkeypatch, name, pack):
    monkeypatch.setattr(fetching, "MAX_BYTES", 1000)
    packed, charged = pack(bytes(1000)), []
    network = Network(reply(packed[:9], packed[9:], content_encoding=name))
    assert (network.fetch("http://a.test/", charged.append), sum(charged)) == (bytes(1000), 1000)
    network = Network(reply(pack(bytes(1001)), AssertionError("read on"), content_encoding=name))
    assert network.error("http://a.test/").code == TOO_LARGE


def test_too_much_promised_or_packed_into_nothing(monkeypatch):
    monkeypatch.setattr(fetching, "MAX_BYTES", 1000)
    empty_blocks = b"\x78\x9c" + b"\0\0\0\xff\xff" * 200
    for answer in (reply(content_length="1001"), reply(empty_blocks, content_encoding="deflate")):
        assert Network(answer).error("http://a.test/").code == TOO_LARGE


class Pages(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # keeps a connection open, if the caller does

    def do_GET(self):
        self.server.hosts.append(self.headers["host"])
        path, _, location = self.path.partition("?to=")
        if path == "/stalled":
            self.rfile.read()
            return
        body = {"/a.png": PICTURE, "/a.mp4": CLIP, "/packed.pdf": gzip.compress(PDF)}.get(path, b"")
        self.send_response(302 if location else 200)
        self.send_header("location", location)
        self.send_header("content-encoding", "gzip" if "packed" in path else "identity")
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def mock_site(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Pages) as site:
        site.hosts, site.url = [], f"http://127.0.0.1:{site.server_port}"
        if tls:
            site.socket = tls.wrap_socket(site.socket, server_side=True)
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        try:
            yield site
        finally:
            site.shutdown()


def test_a_certificate_is_checked_against_the_name(tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=mock -addext"
    options = ["subjectAltName=DNS:a.test,IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    resolve = Network(names={"a.test": ["127.0.0.1"], "b.test": ["127.0.0.1"]}).resolve

    async def fetch(*hosts):
        fetcher = Fetcher(Settings(allow_url_host="a.test b.test"), resolve)
        for host in hosts:
            assert await fetcher.fetch(f"https://{host}/a.png", lambda _: None) == PICTURE

    with mock_site(tls) as site:
        named, other = (f"{name}.test:{site.server_port}" for name in "ab")
        with pytest.raises(RequestError, match="certificate"):
            asyncio.run(fetch(named))
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        asyncio.run(fetch(named))
        with pytest.raises(RequestError, match="certificate"):  # even right after a good one at its address
            asyncio.run(fetch(named, other))
        assert site.hosts == [named, named]


@pytest.fixture(scope="module")
def site():
    with mock_site() as site:
        yield site


@pytest.fixture(scope="module")
def fetching_puppet(smolvlm, vocabulary, site):
    with Puppet(
        smolvlm, vocabulary, no_urls=False, allow_url_host=site.url.removeprefix("http://")
    ) as puppet:
        yield puppet


def linked(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def test_a_video_is_fetched_under_the_same_caps(fetching_puppet, site, monkeypatch):
    parts = [{"type": "video_url", "video_url": {"url": f"{site.url}/a.mp4"}}]
    assert fetching_puppet.ask(parts, max_tokens=1).usage.prompt_tokens_details.image_tokens == 3 * 64
    monkeypatch.setattr(fetching, "MAX_BYTES", len(CLIP) - 1)
    with pytest.raises(openai.BadRequestError) as caught:
        fetching_puppet.ask(parts)
    assert caught.value.code == "video_file_too_large"


def test_proxy_variables_are_ignored(site, monkeypatch):
    with mock_site() as proxy:
        for name, value in {"http_proxy": proxy.url, "all_proxy": proxy.url, "no_proxy": ""}.items():
            monkeypatch.setenv(name, value)
        fetcher = Fetcher(Settings(allow_url_host="127.0.0.1"))
        assert (asyncio.run(fetcher.fetch(f"{site.url}/a.png", lambda _: None)), proxy.hosts) == (PICTURE, [])


def test_a_url_gives_the_same_prompt_as_the_file_inline(fetching_puppet, site):
    puppet, picture_url, pdf_url = fetching_puppet, f"{site.url}/?to=/a.png", f"{site.url}/packed.pdf"
    puppet.says()
    puppet.ask([image(PICTURE, "low"), file(PDF, detail="low")])
    puppet.ask([linked(picture_url), linked(pdf_url)])
    parts = [{"type": "input_image", "image_url": picture_url}, {"type": "input_file", "file_url": pdf_url}]
    puppet.client.responses.create(
        input=[{"role": "user", "content": [p | {"detail": "low"} for p in parts]}]
    )
    fields = {"image": picture_url, "file": pdf_url, "detail": "low"}
    puppet.http.post(CHAT, files={name: (None, value) for name, value in fields.items()})
    messages = [{"role": "user", "content": [linked(picture_url), linked(pdf_url)]}]
    ended(puppet, submit(puppet, [line("a", CHAT, messages=messages)], CHAT))
    inline, *others = (request.prompt for request in puppet.requests)
    assert len(inline.blobs) == 3 and others == [inline] * 4


def test_chats_forms_and_batches_refuse_alike(fetching_puppet, site):
    puppet = fetching_puppet
    with mock_site() as forbidden:
        for url in (f"{forbidden.url}/a.png", f"{site.url}/?to={forbidden.url}/a.png"):
            with pytest.raises(openai.BadRequestError) as caught:
                puppet.ask([image(PICTURE), linked(url)])
            assert caught.value.code == REFUSED and "content[1]" in caught.value.param
            assert puppet.http.post(CHAT, files={"image": (None, url)}).json()["error"]["code"] == REFUSED
        lines = [line("a", CHAT, messages=[{"role": "user", "content": [linked(url)]}])]
        _, _, failures = ended(puppet, submit(puppet, lines, CHAT))
        assert (ids(failures), failures[0]["error"]["code"], forbidden.hosts) == (["a"], REFUSED, [])


@pytest.mark.parametrize(
    ("cap", "value", "path", "code"),
    [
        ("MAX_NAMED_BYTES", 2 * len(PICTURE) - 1, "a.png", TOO_LARGE),
        ("READING_SECONDS", 0.05, "stalled", FAILED),
    ],
)
def test_the_urls_of_one_request_share_caps(fetching_puppet, site, monkeypatch, cap, value, path, code):
    monkeypatch.setattr(reading, cap, value)
    with pytest.raises(openai.BadRequestError, match="of one request") as caught:
        fetching_puppet.ask([linked(f"{site.url}/{path}")] * 2)
    assert caught.value.code == code
