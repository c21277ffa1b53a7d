"""Time documents and piles of them. Prints lines of JSON. Needs Sightserve's `dev` extra.

    python benchmarks/piles.py http://127.0.0.1:8000/v1 MEASURE [--count N] [--seed 1]

formats  A receipt to JSON from each kind of file.
pile     Receipts to JSON by eight clients, by a batch, and by `sightserve extract`.
lines    Short text requests by 32 clients, and by a batch.
sharing  Live requests on an idle server, and beside a batch of receipts.
memory   The peak memory of a local server's processes over batches of 1,000 lines and of `count`.

With --plain the server gets only JPEG and PNG in live requests, and the time to convert to them counts.
"""

import argparse
import io
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import openai
import pillow_heif
import psutil
import pypdfium2
from client import Client, as_file
from PIL import Image, ImageSequence
from receipts import draw_receipt, receipt_file
from workloads import QUESTION, SCHEMA, story

pillow_heif.register_heif_opener()
# The size of a page in pixels, the number of pages, and how Pillow saves them.
FORMATS = {
    "JPEG, 48 MP": ((6000, 8000), 1, {"format": "JPEG"}),
    "HEIC, 12 MP": ((3024, 4032), 1, {"format": "HEIF", "enc_params": {"preset": "ultrafast"}}),
    "TIFF, 300 dpi": ((2550, 3400), 1, {"format": "TIFF", "compression": "tiff_lzw"}),
    "PDF, 1 page": ((2550, 3400), 1, {"format": "PDF", "resolution": 300}),
    "PDF, 4 pages": ((2550, 3400), 4, {"format": "PDF", "resolution": 300, "save_all": True}),
}


def formats(run):
    for name, (size, num_pages, options) in FORMATS.items():
        seconds = []
        for _ in range(run.count or 3):
            first, *rest = (draw_receipt(seed)[0].resize(size) for seed in run.seeds(num_pages))
            first.save(file := io.BytesIO(), append_images=rest, **options)
            started = time.perf_counter()
            parts = _as_plain(file.getvalue()) if run.is_plain else [file.getvalue()]
            reply = run.client.ask(*parts, QUESTION, max_tokens=120, schema=SCHEMA)
            seconds.append(time.perf_counter() - started)
        yield {"file": name, "seconds": median(seconds), "prompt_tokens": reply.prompt_tokens}


def pile(run):
    ways = {"clients": lambda files: run.live(list(map(run.reading, files)), 8)}
    if not run.is_plain:
        ways |= {"batch": lambda files: run.batch(list(map(run.reading, files))), "extract": run.extract}
    for name, way in ways.items():
        files, truths = zip(*map(receipt_file, run.seeds(run.count or 24)), strict=True)
        started = time.perf_counter()
        answers = way(files)
        seconds = (time.perf_counter() - started) / len(files)
        pairs = zip(map(json.loads, answers), truths, strict=True)
        right = sum(answer[key] == truth[key] for answer, truth in pairs for key in truth)
        yield {"by": name, "seconds_each": seconds, "fields_right": right, "fields": 3 * len(files)}


def lines(run):
    for name in ("clients",) if run.is_plain else ("clients", "batch"):
        bodies = [run.writing(seed, 16) for seed in run.seeds(run.count or 1000)]
        started = time.perf_counter()
        run.live(bodies, 32) if name == "clients" else run.batch(bodies)
        yield {"by": name, "lines_per_s": len(bodies) / (time.perf_counter() - started)}


def sharing(run):
    def timings():
        replies = []
        for seed in run.seeds(run.count or 9):
            time.sleep(0.7)  # for the batch to get going again
            replies.append(run.client.ask(story(seed), max_tokens=128, temperature=1, seed=seed))
        receipts = [
            run.client.ask(receipt_file(seed)[0], QUESTION, max_tokens=120, schema=SCHEMA)
            for seed in run.seeds(3)
        ]
        return {
            "first_token_s": median(reply.arrivals[0] for reply in replies),
            "tokens_per_s": median(reply.tokens / (reply.seconds - reply.arrivals[0]) for reply in replies),
            "receipt_s": median(reply.seconds for reply in receipts),
        }

    yield {"beside": "nothing", **timings()}
    batch = run.submit([run.reading(receipt_file(seed)[0]) for seed in run.seeds(60)])
    time.sleep(5)
    yield {"beside": "a batch", **timings()}
    run.sdk.batches.cancel(batch.id)


def memory(run):
    listeners = [
        c for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr.port == run.sdk.base_url.port
    ]
    server = psutil.Process(listeners[0].pid)
    processes = {"server_mb": server, "engine_mb": server.children()[0]}
    for count in (1000, run.count or 50_000):
        batch, peaks = (
            run.submit([run.writing(seed, 1) for seed in run.seeds(count)]),
            dict.fromkeys(processes, 0),
        )
        for now in run.following(batch):  # noqa: B007
            peaks = {name: max(peaks[name], processes[name].memory_info().rss >> 20) for name in peaks}
        yield {"lines": now.request_counts.completed, **peaks}


class Run:
    def __init__(self, arguments):
        self.url, self.count, self.is_plain = arguments.url, arguments.count, arguments.plain
        self.client, self.sdk = Client(self.url), openai.OpenAI(base_url=self.url, api_key="unused")
        self._next_seed = random.Random(f"{arguments.measure} {arguments.seed}").getrandbits(24)
        self.client.ask("Hello", max_tokens=8)

    def seeds(self, count):
        """Never the same twice, so that no cache answers."""
        self._next_seed += count
        return range(self._next_seed - count, self._next_seed)

    def reading(self, file):
        form = {"type": "json_schema", "json_schema": {"name": "receipt", "schema": SCHEMA}}
        messages = [self.client.message(file, QUESTION)]
        return {"messages": messages, "response_format": form, "temperature": 0, "max_tokens": 120}

    def writing(self, seed, num_tokens):
        messages = [self.client.message(story(seed))]
        return {"messages": messages, "temperature": 0, "max_tokens": num_tokens, "ignore_eos": True}

    def live(self, bodies, num_clients):
        with ThreadPoolExecutor(num_clients) as pool:
            return list(pool.map(lambda body: _content(self.client.post("chat/completions", **body)), bodies))

    def submit(self, bodies):
        data = "".join(
            json.dumps({"custom_id": str(n), "body": body}) + "\n" for n, body in enumerate(bodies)
        )
        file = self.sdk.files.create(
            file=("requests.jsonl", data.encode()), purpose="batch", expires_after=_AN_HOUR
        )
        return self.sdk.batches.create(
            input_file_id=file.id,
            endpoint="/v1/chat/completions",
            completion_window="24h",
            output_expires_after=_AN_HOUR,
        )

    def following(self, batch):
        while batch.status in ("validating", "in_progress", "finalizing"):
            time.sleep(0.2)
            yield (batch := self.sdk.batches.retrieve(batch.id))

    def batch(self, bodies):
        *_, batch = self.following(self.submit(bodies))
        rows = self.sdk.files.content(batch.output_file_id).text.splitlines()
        assert len(rows) == len(bodies), batch.errors
        return [_content(json.loads(row)["response"]["body"]) for row in rows]

    def extract(self, files):
        with tempfile.TemporaryDirectory() as folder:
            for number, file in enumerate(files):
                Path(folder, f"{number:06}.jpg").write_bytes(file)
            schema = Path(__file__).parents[1] / "docs/examples/receipt.schema.json"
            options = ["--url", self.url, "--schema", schema, "--prompt", QUESTION]
            printed = subprocess.check_output(
                [sys.executable, "-m", "sightserve.server", "extract", *options, folder]
            )
        rows = sorted(map(json.loads, printed.splitlines()), key=lambda row: row["path"])
        return [json.dumps(row["data"]) for row in rows]


_AN_HOUR = {"anchor": "created_at", "seconds": 3600}


def _content(reply):
    return reply["choices"][0]["message"]["content"]


def _as_plain(file):
    """As a client would have to, by way of JPEG since that is quickest."""
    if file.startswith(b"%PDF"):
        pages = [page.render(2048 / max(page.get_size())).to_pil() for page in pypdfium2.PdfDocument(file)]
    elif (picture := Image.open(io.BytesIO(file))).format == "JPEG":
        return [file]
    else:
        pages = ImageSequence.Iterator(picture)
    return [as_file(page, "JPEG") for page in pages]


def main():
    measures = {measure.__name__: measure for measure in (formats, pile, lines, sharing, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--count", type=int)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--plain", action="store_true")
    arguments = parser.parse_args()
    for figures in measures[arguments.measure](Run(arguments)):
        print(
            json.dumps({key: round(x, 3) if isinstance(x, float) else x for key, x in figures.items()}),
            flush=True,
        )


if __name__ == "__main__":
    main()
