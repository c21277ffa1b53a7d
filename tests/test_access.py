"""Who may ask, what keys keep apart, and what the log leaves out."""

import json
import re
import socket

import httpx
import openai
import pytest
from batching import CHAT, COMPLETIONS, ended, line, submit
from callers import Caller
from pdfs import drawn, filled, saved
from puppet import Puppet
from serving import TINY, Server, file, file_bytes, image, noise, sightserve, text, wait_until

from sightserve.server.documents.drawing import Drawing
from sightserve.server.settings import gather_settings

FIRST, SECOND = "sk-first-7Qz", "sk-second, 9Xw"
PICTURE = file_bytes(noise(16, 16))


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def outcome(response):
    return response.json()["error"]["code"] if response.is_error else response.status_code


@pytest.fixture(scope="module")
def locked(smolvlm, vocabulary):
    with Puppet(smolvlm, vocabulary, api_key=[FIRST, SECOND]) as puppet:
        yield puppet


@pytest.fixture(scope="module")
def keyless(smolvlm, vocabulary):
    with Puppet(smolvlm, vocabulary, allow_host="Models.test:8443") as puppet:
        yield puppet


def test_several_keys_from_each_source(tmp_path, monkeypatch):
    (config := tmp_path / "config.toml").write_text(f'api-key = ["{FIRST}", "{SECOND}"]')
    assert gather_settings({"config": config}).api_key == (FIRST, SECOND)
    monkeypatch.setenv("SIGHTSERVE_API_KEY", f"{SECOND}\r\n\n{FIRST}\n")
    assert gather_settings({"config": config}).api_key == (SECOND, FIRST)
    settings = gather_settings({"api_key": [FIRST]})
    assert settings.api_key == (FIRST,) and FIRST not in repr(settings)


def test_every_route_needs_a_key_but_health_and_the_playgrounds_files(locked):
    paths = locked.http.get("/openapi.json", headers=bearer(FIRST)).json()["paths"]
    routes = {(method, re.sub("{.*}", "x", path)) for path in paths for method in paths[path]}
    public = {("get", path) for path in ("/health", "/", "/playground/main.js")}
    routes |= {
        ("post", "/playground/preview"),
        ("get", "/docs"),
        ("get", "/openapi.json"),
        ("get", "/nowhere"),
    }
    assert len(routes) > 18
    for route in routes | public:
        assert outcome(locked.http.request(*route)) == (200 if route in public else "invalid_api_key"), route
    assert locked.http.get("/playground/%2e%2e/v1/models").status_code == 404


def test_only_a_whole_key_will_do(locked):
    def status(value):
        return locked.http.get("/v1/models", headers={"authorization": value.encode()}).status_code

    assert {status(value) for value in (f"Bearer {FIRST}", f"bearer  {SECOND}")} == {200}
    near_misses = [f"Bearer {key}" for key in (FIRST[:-1], FIRST + "x", FIRST.upper(), "sk-second", "clé")]
    assert {status(value) for value in (*near_misses, "Bearer", FIRST, f"Token {FIRST}", "")} == {401}


def test_a_browser_can_give_the_key_as_a_password_for_the_description_only(locked):
    for path in ("/docs", "/openapi.json"):
        assert locked.http.get(path, auth=("anyone", SECOND)).status_code == 200
        for options in ({"auth": (SECOND, "wrong")}, {"headers": {"authorization": b"Basic \xe9"}}):
            refusal = locked.http.get(path, **options)
            assert (refusal.status_code, refusal.headers["www-authenticate"][:5]) == (401, "Basic")
    refusal = locked.http.get("/v1/models", auth=("anyone", SECOND))
    assert (refusal.status_code, refusal.headers["www-authenticate"]) == (401, "Bearer")


def test_a_stranger_is_refused_before_the_body_is_read(locked):
    with socket.create_connection(("127.0.0.1", locked.http.base_url.port), 60) as connection:
        connection.sendall(b"POST /v1/files HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 401")


def test_without_a_key_the_host_must_be_our_own(keyless):
    def ask(host):
        return {outcome(keyless.http.get(path, headers={"host": host})) for path in ("/v1/models", "/")}

    for host in "LOCALHOST:1 app.localhost 127.0.0.1 [::1]:1 host.docker.internal:1 models.test".split():
        assert ask(host) == {200}, host
    for host in "site.test localhost.site.test notlocalhost 127.0.0.1.site.test:1 a.models.test".split():
        assert ask(host) == {"host_not_allowed"}, host


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://site.test"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
    ],
)
def test_without_a_key_other_sites_may_only_link_to_our_pages(keyless, headers):
    form = {"files": {"file": b"a"}, "data": {"purpose": "batch"}}
    assert outcome(keyless.http.post("/v1/files", headers=headers, **form)) == "cross_site_request"
    assert outcome(keyless.http.get("/v1/files", headers=headers)) == "cross_site_request"
    assert {outcome(keyless.http.get(path, headers=headers)) for path in ("/", "/docs")} == {200}
    for own in ({"origin": keyless.url}, {"sec-fetch-site": "none"}):
        assert keyless.http.get("/v1/files", headers=own).json()["data"] == []


def test_a_key_settles_host_and_site_but_cors_stays_off(locked, keyless):
    headers = {"host": "site.test", "origin": "https://other.test", **bearer(FIRST)}
    responses = [locked.http.get("/v1/models", headers=headers)]
    assert responses[0].status_code == 200
    preflight = {"origin": "https://other.test", "access-control-request-method": "POST"}
    responses += [server.http.options(CHAT, headers=preflight) for server in (locked, keyless)]
    assert not [name for response in responses for name in response.headers if "access-control" in name]


@pytest.mark.parametrize("keys", [(FIRST, SECOND), (SECOND, FIRST)])
def test_files_and_batches_belong_to_one_key(locked, keys):
    owner, other = (Caller(locked, key) for key in keys)
    stored = owner.client.files.create(file=("a.png", PICTURE), purpose="vision")
    parts = [{"type": "file", "file": {"file_id": stored.id, "detail": "low"}}]
    lines = [line("a", CHAT, messages=[{"role": "user", "content": parts}])]
    batch, answers, _ = ended(owner, submit(owner, lines, CHAT))
    assert len(answers) == 1
    files, batches = other.client.files, other.client.batches
    file_ids = {stored.id, batch.input_file_id, batch.output_file_id}
    for attempt, argument in [
        *((attempt, name) for attempt in (files.retrieve, files.content, files.delete) for name in file_ids),
        (batches.retrieve, batch.id),
        (batches.cancel, batch.id),
        (other.ask, parts),
    ]:
        with pytest.raises(openai.NotFoundError):
            attempt(argument)
    with pytest.raises(openai.NotFoundError):
        batches.create(input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h")
    assert ended(other, submit(other, lines, CHAT))[2][0]["error"]["code"] == "file_not_found"
    for caller, expected in ((owner, file_ids | {batch.id}), (other, set())):
        listed = {entry.id for entry in (*caller.client.files.list(), *caller.client.batches.list())}
        assert listed & (file_ids | {batch.id}) == expected


def test_a_filename_is_only_a_label(locked, tmp_path):
    for name in ("../../escaped.html", str(tmp_path / "escaped.html")):
        stored = locked.client.files.create(file=(name, b"<script>", "text/html"), purpose="user_data")
        headers = locked.client.files.content(stored.id).response.headers
        assert (stored.filename, headers["content-type"]) == (name, "application/octet-stream")
        assert re.fullmatch("attachment; [^/]*escaped.html", headers["content-disposition"])
    assert not [*tmp_path.iterdir(), *locked.settings.data_dir.rglob("escaped*")]


def test_every_way_of_asking_has_its_keys_cache_scope(locked):
    scopes = []
    for key in (FIRST, SECOND):
        locked.says()
        caller = Caller(locked, key)
        caller.ask("Hi")
        locked.http.post(COMPLETIONS, json={"prompt": "Hi", "max_tokens": 1}, headers=bearer(key))
        caller.client.responses.create(input="Hi")
        locked.http.post(CHAT, files={"prompt": (None, "Hi")}, headers=bearer(key))
        ended(caller, submit(caller, [line("a")]))
        scopes.append([request.cache_scope for request in locked.requests])
    assert scopes == [[own[0]] * 5 for own in scopes] and scopes[0] != scopes[1]


def test_drawn_pages_are_remembered_for_one_key(locked, monkeypatch):
    orders, carry_out = [], Drawing.carry_out
    monkeypatch.setattr(Drawing, "carry_out", lambda *given: orders.append(given) or carry_out(*given))
    parts, counts = [file(saved(drawn(filled(1, 0, 0), size=(60, 80))), detail="low")], []
    for key in (FIRST, FIRST, SECOND):
        Caller(locked, key).ask(parts)
        counts.append(len(orders))
    assert counts == [2, 2, 4]


class Wide(Server):
    """Listens on every address, and is reached over loopback."""

    def __init__(self, data_dir, *arguments):
        super().__init__(TINY, "--host", "0.0.0.0", "--no-urls", "--data-dir", data_dir, *arguments)

    def _address(self):
        return (url := super()._address()) and url.replace("0.0.0.0", "127.0.0.1")


def test_listening_wider_needs_a_key_or_an_opt_out(data_dir):
    result = sightserve("serve", "./missing", "--host", "0.0.0.0", "--port", 0, "--api-key", " ")
    assert result.returncode == 1 and "--api-key, or --no-auth" in result.stderr
    with Wide(data_dir, "--no-auth") as server:
        assert outcome(server.http.get("/v1/models")) == 200
        assert outcome(server.http.get("/v1/models", headers={"host": "site.test"})) == "host_not_allowed"


@pytest.fixture(scope="module", params=["text", "json"])
def real(request, data_dir):
    keys = [word for key in (FIRST, SECOND, "unused") for word in ("--api-key", key)]
    with Wide(data_dir, "--log-format", request.param, *keys) as server:
        server.log_format = request.param
        yield server


def test_both_caches_are_separate_for_each_key_and_salt(real):
    def ask(key, salt, opening):
        """The prompt tokens that were cached, and the tiles so far."""
        parts = [text(opening), image(PICTURE), text("Hi")]
        usage = Caller(real, key).ask(parts, {"cache_salt": salt}, max_tokens=1).usage
        metrics = real.http.get("/metrics", headers=bearer(key)).text
        hits = float(re.search("mm_cache_hits_total{.*} (.*)", metrics)[1])
        return usage.prompt_tokens_details.cached_tokens, hits

    hits = 0
    for scope in [(FIRST, ""), (SECOND, ""), (FIRST, "salt"), (SECOND, "salt")]:
        assert ask(*scope, "One") == (0, hits)
        assert ask(*scope, "Two")[1] > hits
        cached, hits = ask(*scope, "One")
        assert cached > 0


def test_no_key_prompt_or_picture_reaches_the_log(real):
    secret, caller, picture = "Hush4", Caller(real, SECOND), image(noise(8, 8))
    caller.ask([picture, text(secret)], {secret: secret, "cache_salt": secret}, user=secret)
    linked = {"type": "image_url", "image_url": {"url": f"http://me:{secret}@{secret}.test/{secret}"}}
    for bad in ([linked], [image(secret.encode())], [file(f"%PDF-{secret}".encode())], secret * 200):
        with pytest.raises(openai.BadRequestError):
            caller.ask(bad)
    caller.client.files.create(file=(secret, secret.encode()), purpose="user_data")
    ended(caller, submit(caller, [line(secret, prompt=secret), secret.encode()]))
    with httpx.Client(base_url=real.url, headers=bearer(FIRST)) as http:
        http.get(f"/v1/files/{secret}?key={FIRST}")
        http.get(f"/{FIRST}")
        http.get("/docs", auth=(secret, FIRST))
        for path in (CHAT, "/v1/files"):
            for kind in ("application/json", "multipart/form-data; boundary=x"):
                http.post(path, content=secret, headers={"content-type": kind})
        last = http.get("/v1/models", headers=bearer(secret)).headers["x-request-id"]
    wait_until(lambda: last in real.log)
    for private in (secret, FIRST, "sk-second", picture["image_url"]["url"][-60:-20]):
        assert private.lower() not in real.log.lower()
    if real.log_format == "json":
        assert any(json.loads(row).get("key") == 2 for row in real.log.splitlines())
    else:
        assert " key=2 " in real.log
