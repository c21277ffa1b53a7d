"""The real routes and decoding over a socket, with a model that says what it is told, a byte at a time."""

import asyncio
import socket
import tempfile
import threading
from collections import Counter
from dataclasses import replace
from unittest import mock

import httpx
import numpy as np
import openai
import uvicorn
from scripted import ScriptedRunner
from serving import Asking, wait_until

from sightserve.engines.contract import Failed, Load
from sightserve.engines.decoding.step_loop import StepLoop
from sightserve.engines.errors import EngineError, RequestError
from sightserve.engines.families import family_of
from sightserve.engines.intake import Intake
from sightserve.engines.picture_intake import PictureIntake
from sightserve.engines.runner import Limits
from sightserve.server.app import create_app
from sightserve.server.settings import Settings


class Puppet(Asking):
    """Wants to say `lines[0]` to the first request that reaches it, `lines[1]` to the next, and so on."""

    model = "puppet"
    load, num_replicas, kv_usage, totals = Load(), 1, 0.0, Counter()

    def __init__(self, checkpoint, vocabulary, cue=("Assistant:", " "), end="<end_of_utterance>", **settings):
        """The cue is the last text that is sure to stay in the prompt, and what follows before the answer."""
        self._folder = tempfile.TemporaryDirectory()
        self.settings = Settings(
            **{"model": self.model, "data_dir": self._folder.name, "no_urls": True} | settings
        )
        self._vocabulary = vocabulary
        self._cue, self._lead = map(str.encode, cue)
        self._control_ids = {vocabulary.bytes_of(n): n for n in vocabulary.control_ids}
        self._end_id = self._control_ids[end.encode()]
        self._byte_ids = {data[0]: n for n in range(1000) if len(data := vocabulary.bytes_of(n)) == 1}
        self._limits = Limits(num_slots=8, context_length=2000, kv_tokens=16000, step_tokens=2000)
        family = family_of(checkpoint)
        traits = replace(ScriptedRunner(self._limits).traits, vocab_size=vocabulary.size)
        with mock.patch.object(family, "vocabulary", return_value=vocabulary):  # which takes seconds to build
            self._intake = Intake(PictureIntake(family, True), traits)
        self.info = replace(self._intake.info, max_sequences=self.settings.max_sequences or 32)
        self.says()

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._server = uvicorn.Server(uvicorn.Config(create_app(self, self.settings), log_config=None))
        self._thread = threading.Thread(target=self._server.run, args=[[listener]])
        self._thread.start()
        wait_until(lambda: self._server.started)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=[*self.settings.api_key, "unused"][0], max_retries=0
        )
        self.http = httpx.Client(base_url=url)
        return self

    def __exit__(self, *_):
        self.client.close()
        self.http.close()
        self._server.should_exit = True
        self._thread.join()
        self._intake.pictures.close()
        self._folder.cleanup()

    def says(self, *lines, fails_after=None, by_token=False):
        """By token, it writes as a model would, with control tokens where the lines name them."""
        self._lines, self._fails_after, self._by_token, self.requests = list(lines), fails_after, by_token, []

    @property
    def prompts(self):
        return [request.prompt.text for request in self.requests]

    def check_ready(self):
        pass

    def cancel(self, request_id):
        pass

    async def generate(self, request):
        self.requests.append(request)
        line = (self._lines.pop(0) if self._lines else "").encode()
        try:
            accepted, choices = self._intake.prepare(request)
        except RequestError as error:
            yield Failed(error)
            return
        yield accepted
        is_picking = request.constraint and "NAME" in request.constraint.source  # then the odds count
        by_byte = not (is_picking or self._by_token)
        runner = ScriptedRunner(self._limits, lambda held, _: self._logits(held, line, by_byte))
        loop, steps = StepLoop(runner, 1 << 20), 0
        loop.add(choices)
        while loop.has_work:
            if (steps := steps + 1) == self._fails_after:
                yield Failed(EngineError("Broken."))
                return
            for _, event in loop.step() + loop.take_text():
                yield event
            await asyncio.sleep(0)

    def _logits(self, held, line, by_byte):
        text_ids = [token for token in held if token >= 0]  # the others are embeddings
        said = b"".join(map(self._vocabulary.bytes_of, text_ids)).rpartition(self._cue)[2]
        rest = (self._lead + line).removeprefix(said) if (self._lead + line).startswith(said) else b""
        logits = np.zeros(self._vocabulary.size, np.float32)
        logits[self._end_id] = 30
        if not by_byte:
            starts = {rest.find(name): name for name in self._control_ids if name in rest}
            if 0 in starts:
                logits[self._control_ids[starts[0]]] = 60
            rest = rest[: min(starts, default=None)]
        if rest:
            logits[self._vocabulary.for_grammars.tokenize_bytes(rest)[0]] = 60
            logits[self._byte_ids[rest[0]]] += 90 * by_byte
        return logits
