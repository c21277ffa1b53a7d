"""As much of Hugging Face's hub as a download uses, on loopback, with its ways of going wrong."""

import hashlib
import json
import os
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

MEMBER = "hf_member"  # the token that opens gated repositories


def files_of(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir()}


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # each as its files' contents. Those named */gated are.
        self.requests = []
        self.outage = None  # "silent", "hanging up" or a status
        self.stalls_in = self.cuts = None  # the name of a file, of which only half is sent
        self.has_stalled, self._closing = threading.Event(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self.shutdown()
        self.server_close()

    def environment(self, home):
        ours = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        return ours | {"HF_ENDPOINT": self.url, "HF_HOME": str(home)}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        hub.requests.append((path, self.headers["User-Agent"]))
        if hub.outage == "silent":
            return hub._closing.wait()
        if hub.outage:
            return hub.outage == "hanging up" or self._reply(hub.outage)
        repository, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(.*)", path).groups()
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if (files := hub.repositories.get(repository)) is None:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"}) if token else self._reply(401)
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if rest.startswith("/tree/"):
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files]
            return self._reply(200, body=json.dumps(tree).encode())
        if not rest.startswith("/resolve/"):
            listing = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._reply(200, body=json.dumps(listing).encode())
        if repository.endswith("/gated") and token != MEMBER:
            return self._reply(403 if token else 401, {"X-Error-Code": "GatedRepo"})
        name = rest.split("/", 3)[3]
        self._reply(200, {"X-Repo-Commit": commit, "ETag": f'"{tags[name]}"'}, files[name], name)

    do_HEAD = do_GET

    def _reply(self, status, headers=(), body=b"", name=""):
        self.send_response(status)
        for header in (dict(headers) | {"Content-Length": len(body), "X-Request-Id": "Root=1-abc"}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "HEAD":
            return
        hub = self.server
        with suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2] if name in (hub.stalls_in, hub.cuts) else body)
        if name == hub.stalls_in:
            hub.has_stalled.set()
            hub._closing.wait()

    def log_message(self, *_):
        pass
