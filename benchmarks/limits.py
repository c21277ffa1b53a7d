"""What a server's limits cost and give. Prints lines of JSON. Needs Sightserve's `dev` extra.

    python benchmarks/limits.py MEASURE [SERVE ARGUMENTS]

refusals  The time to refuse a request that is past a limit, and the memory that it adds at the peak.
growth    The same for a usual request, and for one ten times its size.
fairness  Small requests on an idle server, and beside one huge request.
"""

import json
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from http.client import HTTPConnection
from statistics import median

import httpx
from local import Server, data_url, file_bytes, image, resident_mb, text, wait_until
from PIL import Image
from receipts import WARES, draw_receipt

CHAT = "/v1/chat/completions"
rng = random.Random(1)


def saying(*parts, **fields):
    messages = [{"role": "user", "content": list(parts) or "Hi"}]
    return {"messages": messages, "max_tokens": 1, "cache_prompt": False} | fields


def words(count):
    return text(" ".join(rng.choices(WARES, k=count)))


def receipt(size=(900, 1200), detail="low"):
    return image(file_bytes(draw_receipt(rng.randrange(10**6))[0].resize(size), "JPEG"), detail)


def blank(width, height, detail="auto"):
    return image(file_bytes(Image.new("1", (width, height))), detail)


def pdf(pictures):
    first, *others = pictures
    url = data_url("application/pdf", file_bytes(first, "PDF", save_all=True, append_images=others))
    return {"type": "file", "file": {"file_data": url, "detail": "low"}}


def schema(count):
    return {"properties": {f"field {rng.random()}": {"type": "string"} for _ in range(count)}}


REFUSED = {
    "A body of 200 MB": lambda: b" " * (200 << 20),
    "120 MB of empty lists": lambda: b"[" + b"[]," * (40 << 20),
    "JSON 100,000 deep": lambda: b"[" * 100_000,
    "400,000 wrong messages": lambda: {"messages": [1] * 400_000},
    "100 MB of text": lambda: saying(text("word " * (20 << 20))),
    "A picture of 400 megapixels": lambda: saying(blank(20_000, 20_000)),
    "100 pictures of 64 megapixels": lambda: saying(*[blank(8000 + n, 8000, "low") for n in range(100)]),
    "10,000 pictures": lambda: saying(*[blank(9, 9)] * 10_000),
    "A PDF of 1,200 pages": lambda: saying(pdf([Image.new("L", (9, 9))] * 1200)),
    "A schema 150 deep": lambda: saying(guided_json='{"items":' * 150 + "{}" + "}" * 150),
    "A regex that takes gigabytes": lambda: saying(guided_regex=r"\w" * 200_000),
    "A schema that takes minutes": lambda: saying(guided_json={"required": list(map(str, range(50_000)))}),
    "n of a million": lambda: saying(n=10**6),
    "A stop string of 50 MB": lambda: saying(stop="x" * (50 << 20)),
}
# The usual size, and a request of any size.
GROWING = {
    "words": (250, lambda count: saying(words(count))),
    "pictures": (2, lambda count: saying(*(receipt() for _ in range(count)))),
    "megapixels": (6, lambda count: saying(receipt((round(1000 * count**0.5),) * 2))),
    "pages": (2, lambda count: saying(pdf([draw_receipt(rng.random())[0] for _ in range(count)]))),
    "fields": (100, lambda count: saying(guided_json=schema(count))),
    "choices": (8, lambda count: saying(n=count, max_tokens=32, ignore_eos=True)),
    "tokens written": (200, lambda count: saying(max_tokens=count, ignore_eos=True)),
}
HUGE = {
    "128 endless choices": lambda: saying(n=128, max_tokens=8000, ignore_eos=True),
    "8 pictures in full detail": lambda: saying(*(receipt(detail="high") for _ in range(8))),
}


def post(server, data):
    """httpx takes seconds of its own to send a large body."""
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        started = time.monotonic()
        connection.request("POST", CHAT, data, {"content-type": "application/json"})
        error = json.load(connection.getresponse()).get("error")
        return {"seconds": round(time.monotonic() - started, 2)} | (
            {"error": error["message"][:70]} if error else {}
        )


def measure(server, body):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    before = peak = resident_mb(server)
    with ThreadPoolExecutor(1) as pool:
        posting = pool.submit(post, server, data)
        while wait([posting], 0.1).not_done:
            peak = max(peak, resident_mb(server))
    return posting.result() | {"added_mb": max(peak, resident_mb(server)) - before}


def refusals(server):
    for name, body in REFUSED.items():
        yield {"request": name, **measure(server, body())}


def growth(server):
    for name, (usual, body) in GROWING.items():
        for count in (usual, 10 * usual):
            yield {"request": f"{count} {name}", **measure(server, body(count))}


def fairness(server):
    def small_seconds():
        bodies = {"text": lambda: saying(words(5)), "picture": lambda: saying(receipt())}
        return {
            name: median(measure(server, body())["seconds"] for _ in range(5))
            for name, body in bodies.items()
        }

    def hold(body, done):
        with suppress(httpx.HTTPError), server.http.stream("POST", CHAT, json=body | {"stream": True}):
            done.wait()

    yield {"beside": "nothing", **small_seconds()}
    for name, body in HUGE.items():
        threading.Thread(target=hold, args=[body(), done := threading.Event()]).start()
        wait_until(lambda: server.load()[0])
        yield {"beside": name, **small_seconds(), "still_running": bool(server.load()[0])}
        done.set()
        wait_until(lambda: server.load() == (0, 0))


def main():
    chosen = {"refusals": refusals, "growth": growth, "fairness": fairness}.get("".join(sys.argv[1:2]))
    if not chosen:
        sys.exit(__doc__)
    with Server("--no-urls", *sys.argv[2:]) as server:
        measure(
            server, saying(pdf([Image.new("L", (9, 9))]), guided_json={})
        )  # starts the sandbox's processes
        for figures in chosen(server):
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
