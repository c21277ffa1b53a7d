"""The real command, over a real socket."""

import base64
import io
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
import numpy as np
import openai
import psutil
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

TINY = Path(__file__).parent / "stored" / "export-format-1"  # starts in a second, and holds 128 tokens
COMMAND = [sys.executable, "-m", "sightserve.server"]


def sightserve(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def processes_of(process):
    """Itself first, then all below it."""
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Asking:
    def ask(self, messages, extra=None, **options):
        """Greedy unless told otherwise. `messages` may be one user turn's content."""
        if isinstance(messages, str) or "role" not in messages[0]:
            messages = [{"role": "user", "content": messages}]
        options = {"model": self.model, "temperature": 0, "max_tokens": 8} | options
        return self.client.chat.completions.create(messages=messages, extra_body=extra, **options)

    def metrics(self):
        """Summed over their labels, and without the prefix."""
        totals = Counter()
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                totals[sample.name.removeprefix("sightserve:")] += sample.value
        return dict(totals)


class Server(Asking):
    def __init__(self, *arguments, patience=600):
        self._patience = patience
        self._arguments = [*COMMAND, "serve", *map(str, arguments), "--port", "0"]

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._arguments, stderr=log, start_new_session=True)
        self.url = wait_until(self._address, self._patience)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)
        self.http = httpx.Client(base_url=self.url, timeout=120)
        self.model = self.client.models.list().data[0].id
        return self

    def __exit__(self, *_):
        self.client.close()
        self.http.close()
        self.process.terminate()
        self.process.wait(60)
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def engine(self):
        children = psutil.Process(self.process.pid).children()
        (engine,) = [child for child in children if "sightserve.engines.worker" in child.cmdline()]
        return engine

    def load(self):
        health = self.http.get("/health").json()
        return health["running"], health["waiting"]

    def _address(self):
        assert self.process.poll() is None, self.log
        match = re.search(r"Serving .* at (http://\S+)/v1", self.log)
        return match and match[1]


def text(words):
    return {"type": "text", "text": words}


def file_bytes(picture, kind="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def data_url(media_type, data):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def image(picture, detail="auto"):
    data = picture if isinstance(picture, bytes) else file_bytes(picture)
    url = data_url("image/png", data)
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def file(data, **fields):
    url = data_url("application/pdf", data)
    return {"type": "file", "file": {"file_data": url, "filename": "a.pdf", **fields}}


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def content(reply):
    return reply.choices[0].message.content


def token_bytes(reply):
    return [bytes(entry.bytes) for entry in reply.choices[0].logprobs.content]


def logprobs(reply):
    return [entry.logprob for entry in reply.choices[0].logprobs.content]
