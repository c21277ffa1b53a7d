"""Limits on one request, and on all that are open."""

import asyncio
import functools
import json
import socket
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import pytest
from PIL import Image
from puppet import Puppet
from serving import TINY, Server, file_bytes, image, noise, text, wait_until

from sightserve.server import admission, bodies, service
from sightserve.server.admission import Admission, Held, Overloaded, Ticket
from sightserve.server.batches import store
from sightserve.server.generation import reception
from sightserve.server.room import Place, Room
from sightserve.server.storage import files

CHAT = "/v1/chat/completions"
JSON = {"content-type": "application/json"}
DOT = image(Image.new("L", (1, 1)), "low")


def saying(*parts, **fields):
    return json.dumps({"messages": [{"role": "user", "content": list(parts) or "Hi"}]} | fields)


def num_open(puppet):
    return puppet.metrics()["num_requests_waiting"]  # a puppet shows none as running


@functools.cache
def cut_png(width, height):
    """Only its header is sound, so a refusal for its size shows that nothing was decoded."""
    return file_bytes(Image.new("1", (width, height)))[:80]


@pytest.fixture(scope="module")
def tight(smolvlm, vocabulary):
    with Puppet(smolvlm, vocabulary, max_body_mb=1, queue_mb=1, max_sequences=1, max_queue=2) as puppet:
        yield puppet


@contextmanager
def unread(server, body, promised=None):
    """A caller that sends a request and takes nothing."""
    with socket.socket() as caller:
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        caller.connect(("127.0.0.1", server.http.base_url.port))
        headers = (
            f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {promised or len(body)}"
        )
        caller.sendall(f"POST {CHAT} HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n{body}".encode())
        with caller.makefile("rb") as reply:
            yield reply


@pytest.mark.parametrize(
    ("body", "clue"),
    [
        (lambda: "[" * 100_000, "200 deep"),
        (lambda: saying(metadata=json.loads("[" * 200 + "]" * 200)), "200 deep"),
        (lambda: saying(metadata=[{}] * 100_000), "100,000 opening braces"),
        (lambda: saying(metadata=[0] * 500_000), "500,000 commas"),
        (lambda: saying(seed=10**400), "400 digits"),
        (lambda: saying(text("a" * 100_001)), "100,001 characters"),
        (lambda: saying(*[DOT] * 501), "too_many_images"),
        (lambda: saying(image(cut_png(9000, 9000))), "image_too_large"),
        (
            lambda: saying(*[image(cut_png(9000, 8800) + bytes(n), "low") for n in range(26)]),
            "2,000,000,000 pixels",
        ),
        (lambda: saying(*[image(cut_png(99, 99))] * 3), "context_length_exceeded"),
        (lambda: saying(n=129), "128"),
        (lambda: saying(stop=["a"] * 65), "64"),
        (lambda: saying(stop="a" * 1001), "1000"),
        (lambda: saying(stop_token_ids=[1] * 1001), "1000"),
        (lambda: saying(cache_salt="a" * 10_001), "10000"),
        (lambda: saying({"type": "a" * 100_000}), "type"),
    ],
)
def test_past_a_limit_is_a_short_refusal_that_names_it(puppet, body, clue):
    response = puppet.http.post(CHAT, content=body(), headers=JSON, timeout=60)
    assert response.status_code == 400 and clue in response.text and len(response.text) < 1500


def test_at_the_limits_is_served(puppet):
    fields = {"stop": ["a" * 1000] * 64, "n": 128, "metadata": json.loads("[" * 199 + "]" * 199)}
    assert len(puppet.http.post(CHAT, content=saying(DOT, **fields), headers=JSON).json()["choices"]) == 128


@pytest.mark.parametrize(
    "path", [CHAT, "/v1/completions", "/v1/responses", "/v1/batches", "/playground/preview"]
)
def test_a_body_is_bounded_whether_or_not_it_says_its_length(tight, path):
    for body in (b" " * (2 << 20), iter([b" " * (1 << 19)] * 4)):
        response = tight.http.post(path, content=body, headers=JSON)
        assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")
    assert tight.metrics()["held_request_bytes"] == 0


def test_a_form_is_bounded_but_an_upload_is_not(tight):
    assert tight.http.post(CHAT, files={"image": bytes(2 << 20)}).status_code == 413
    assert tight.client.files.create(file=bytes(2 << 20), purpose="vision").bytes == 2 << 20


def test_a_promise_of_too_much_is_refused_before_any_of_it_is_sent(tight):
    with unread(tight, "", promised=1 << 40) as reply:
        assert b" 413 " in reply.readline()


def test_a_body_that_stops_holds_only_its_bytes_and_not_for_ever(tight, monkeypatch):
    with unread(tight, " " * 900_000, promised=1 << 20):
        wait_until(lambda: tight.metrics()["held_request_bytes"] == 900_000)
        assert tight.ask("Hi").choices
        with pytest.raises(openai.RateLimitError, match="as much media"):
            tight.ask([image(noise(300, 300))])
    wait_until(lambda: tight.metrics()["held_request_bytes"] == 0)
    monkeypatch.setattr(bodies, "SILENCE_SECONDS", 0.05)
    with unread(tight, "{", promised=9) as reply:
        assert b" 408 " in reply.readline()


def test_a_full_queue_is_a_429_until_it_has_room(tight):
    with tight.ask("Hi", {"ignore_eos": True}, n=3, max_tokens=1900, stream=True):
        with pytest.raises(openai.RateLimitError, match="queue is full") as caught:
            tight.ask("Hi")
        assert 1 <= int(caught.value.response.headers["retry-after"]) <= 60
        assert tight.http.get("/v1/models").status_code == 200
    wait_until(lambda: num_open(tight) == 0)
    assert len(tight.ask("Hi", n=9).choices) == 9  # alone, it may be larger than the queue


def test_callers_are_told_to_come_back_at_the_pace_that_places_come_free(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(admission, "time", SimpleNamespace(monotonic=lambda: clock.now))
    queue = Admission(Held(answers=5, num_bytes=1))
    (first := Ticket(queue)).take(answers=5)
    for _ in range(4):
        clock.now += 3
        first.finish_answer()
        Ticket(queue).take(answers=1)

    def wait(answers=1):
        with pytest.raises(Overloaded) as caught:
            Ticket(queue).take(answers)
        return caught.value.retry_seconds

    assert [wait(), wait(), wait(2), wait(99)] == [3, 6, 12, 15]


def test_a_reader_that_stops_costs_a_bounded_buffer_and_gets_an_error(puppet, monkeypatch):
    monkeypatch.setattr(reception, "MAX_UNREAD", 2000)
    body = saying(stream=True, n=128, ignore_eos=True, logprobs=True, top_logprobs=20)
    before = puppet.metrics()["generation_tokens_total"]
    with unread(puppet, body) as reply:
        wait_until(lambda: puppet.metrics()["generation_tokens_total"] > before)
        wait_until(lambda: num_open(puppet) == 0)
        assert puppet.ask("Hi").choices
        last = reply.read().rpartition(b"data: ")[2]
    assert b"slow_reader" in last


def test_a_whole_reply_is_bounded_and_a_stream_that_is_read_is_not(puppet, monkeypatch):
    monkeypatch.setattr(reception, "MAX_WHOLE_LOGPROBS", 500)
    monkeypatch.setattr(reception, "MAX_UNREAD", 500)
    options = {"extra": {"ignore_eos": True}, "max_tokens": 50, "logprobs": True, "top_logprobs": 20}
    with pytest.raises(openai.BadRequestError, match="500 log probabilities"):
        puppet.ask("Hi", **options)
    assert list(puppet.ask("Hi", stream=True, **options))[-1].choices[0].finish_reason == "length"


def test_pictures_wait_for_room_for_their_tiles_and_text_does_not(smolvlm, vocabulary, monkeypatch):
    monkeypatch.setattr(service, "TILE_BYTES", 100_000)
    with Puppet(smolvlm, vocabulary) as puppet:
        endless = {"extra": {"ignore_eos": True}, "n": 4, "max_tokens": 1900, "stream": True}
        holders = [puppet.ask([DOT], **endless) for _ in range(2)]
        with unread(puppet, saying(DOT, max_tokens=1)) as reply:
            wait_until(lambda: num_open(puppet) == 9)
            assert puppet.ask("Hi").choices and len(puppet.requests) == 3
            for holder in holders:
                holder.close()
            assert b" 200 " in reply.readline()


def test_room_goes_by_rank_and_then_by_arrival():
    async def order():
        room, entered = Room(lambda: 10), []

        async def visit(name, place):
            await room.enter(place)
            entered.append(name)
            await asyncio.sleep(0)
            room.leave(place)

        places = {"a": Place(99), "b": Place(6, (1,)), "c": Place(6, (0,)), "d": Place(1, (1,))}
        await asyncio.gather(*(visit(*item) for item in places.items()))
        return "".join(entered)

    assert asyncio.run(order()) == "acbd"


def test_the_store_bounds_its_counts(smolvlm, vocabulary, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILES", 1)
    monkeypatch.setattr(store, "MAX_UNFINISHED", 0)
    with Puppet(smolvlm, vocabulary) as puppet:
        made = puppet.client.files.create(file=b"", purpose="batch")
        with pytest.raises(openai.APIStatusError, match="1 files at most"):
            puppet.client.files.create(file=b"", purpose="batch")
        with pytest.raises(openai.APIStatusError, match="0 batches at most"):
            puppet.client.batches.create(input_file_id=made.id, endpoint=CHAT, completion_window="24h")


def test_headers_are_bounded(tmp_path):
    with Server(TINY, "--data-dir", tmp_path) as server, socket.socket() as caller:
        caller.connect(("127.0.0.1", server.http.base_url.port))
        with pytest.raises(ConnectionError):
            caller.sendall(b"GET /health HTTP/1.1\r\nX-Padding: " + b"a" * (64 << 20))
        assert server.ask("Hi").choices
