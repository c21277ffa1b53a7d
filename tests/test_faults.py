"""The life of the processes: an engine that dies or hangs, signals, and what is left behind."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import openai
import psutil
import pytest
from batching import ended, ids, line, submit
from puppet import Puppet
from serving import TINY, Server, content, image, noise, wait_until

from sightserve.engines import picture_intake
from sightserve.engines.contract import Failed
from sightserve.engines.errors import EngineDown, EngineError, RequestError
from sightserve.engines.families import family_of
from sightserve.engines.prompt import Media, Modality, Prompt
from sightserve.engines.sandbox import Sandbox

LONG = {"extra": {"ignore_eos": True}, "max_tokens": 100, "n": 128}


@pytest.fixture
def tiny(tmp_path):
    return partial(Server, TINY, "--data-dir", tmp_path, "--max-sequences", 1)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def health(server):
    return server.http.get("/health").status_code


@pytest.mark.parametrize(
    ("sent", "options", "symptom"),
    [
        (signal.SIGKILL, [], "was killed"),
        (signal.SIGSTOP, [], "stood still"),
        (signal.SIGSTOP, ["--step-timeout", 2], "more than 2 s"),
    ],
)
def test_an_engine_that_dies_or_hangs_fails_its_requests_and_is_replaced(tiny, sent, options, symptom):
    with tiny(*options) as server, ThreadPoolExecutor() as pool:
        before, engine = content(server.ask([image(noise(20, 20))])), server.engine
        helpers = engine.children()
        stream, whole = server.ask("Hi", stream=True, **LONG), pool.submit(server.ask, "Hi", **LONG)
        wait_until(lambda: sum(server.load()) > 128)
        engine.send_signal(sent)
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(stream)
        response = whole.exception().response
        assert (response.status_code, health(server)) == (503, 503) and int(response.headers["retry-after"])
        with pytest.raises(openai.InternalServerError, match="being restarted"):
            server.ask("Hi")
        wait_until(lambda: health(server) == 200)
        assert content(server.ask([image(noise(20, 20))])) == before and server.load() == (0, 0)
        assert symptom in server.log and server.metrics()["engine_restarts_total"] == 1
        assert helpers and all(map(is_gone, [engine, *helpers]))


def test_a_failed_restart_is_tried_again_and_a_batch_loses_nothing(tmp_path):
    (model := tmp_path / "model").mkdir()
    for path in TINY.iterdir():
        (model / path.name).write_bytes(path.read_bytes())
    with Server(model, "--data-dir", tmp_path, "--max-sequences", 1) as server:
        batch = submit(server, [line(n, max_tokens=100, n=2, ignore_eos=True) for n in range(30)])
        wait_until(lambda: server.load()[0])
        model.rename(tmp_path / "away")
        server.engine.kill()
        wait_until(lambda: "Trying again" in server.log)
        (tmp_path / "away").rename(model)
        _, answers, failures = ended(server, batch)
        assert (ids(answers), failures) == ([str(n) for n in range(30)], [])


def test_a_line_that_always_stops_the_engine_fails_alone(smolvlm, vocabulary):
    class Fragile(Puppet):
        """Takes every open request with it."""

        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.open, self.num_deaths = set(), 0

        async def generate(self, request):
            self.open.add(request.id)
            deaths_before, is_fatal = self.num_deaths, "fatal" in request.prompt
            self.num_deaths += is_fatal
            try:
                async for event in super().generate(request):
                    if self.num_deaths > deaths_before:
                        event = Failed(EngineDown("Stopped.", 1, was_alone=len(self.open) == 1))
                    if isinstance(event, Failed) or hasattr(event, "reason"):
                        self.open.discard(request.id)
                    yield event
            finally:
                self.open.discard(request.id)

    with Fragile(smolvlm, vocabulary) as puppet:
        lines = [line(name, max_tokens=30, ignore_eos=True) for name in ("a", "b", "fatal", "c")]
        _, answers, failures = ended(puppet, submit(puppet, lines))
    assert (ids(answers), ids(failures)) == (["a", "b", "c"], ["fatal"])
    assert "stops the engine" in failures[0]["error"]["message"]


def test_sigterm_to_the_whole_group_lets_open_requests_finish(tiny):
    with tiny() as server:
        stream = server.ask("Hi", stream=True, **LONG | {"n": 32})
        os.killpg(server.process.pid, signal.SIGTERM)
        assert sum(bool(chunk.choices[0].finish_reason) for chunk in stream) == 32
        assert server.process.wait(30) == 0 and "engine" not in server.log


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_what_outlasts_the_drain_gets_an_error_and_nothing_is_left(tiny, sent, status):
    with tiny("--drain-seconds", 1) as server, socket.socket() as unfinished:
        unfinished.connect(("127.0.0.1", server.http.base_url.port))
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
        unfinished.sendall(f"{head}\r\nContent-Length: 9\r\n\r\n{{".encode())
        stream = server.ask("Hi", stream=True, **LONG)
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.engine.suspend()
        os.killpg(server.process.pid, sent)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert unfinished.recv(99).startswith(b"HTTP/1.1 503")
        assert server.process.wait(30) == status and "Traceback" not in server.log
        wait_until(lambda: all(map(is_gone, family)), 5)


def test_killing_the_server_ends_even_processes_that_hang(tiny):
    with tiny() as server:
        server.http.post("/playground/preview", content=b"%PDF-")
        family = psutil.Process(server.process.pid).children(recursive=True)
        for process in family:
            process.suspend()
        server.process.kill()
        assert len(family) >= 3 and wait_until(lambda: all(map(is_gone, family)), 5)


def test_a_decoder_that_crashes_fails_its_picture_alone():
    family, prompt = family_of(TINY), Prompt.join([Media(Modality.IMAGE, b"")])
    with closing(picture_intake.PictureIntake(family, by_tile=True)) as intake:
        with pytest.raises(RequestError, match="Image 1 is damaged"):
            intake._run(os.abort, "Image 1")
        with pytest.raises(RequestError, match="not in a supported format"):
            next(intake.layouts(prompt, "", lambda: True))


def test_an_unforeseen_error_reaches_neither_the_caller_nor_the_log_in_words(capfd):
    with closing(Sandbox(1)) as sandbox, pytest.raises(EngineError) as caught:
        sandbox.submit(partial(int, "a secret"), 5).outcome.result()
    logged = capfd.readouterr().err
    assert "ValueError" in logged and "secret" not in logged + str(caught.value)


def test_the_processes_open_no_port_but_the_server_s(tiny):
    with tiny() as server:
        server.ask([image(noise(9, 9))], {"guided_regex": "a+"})
        root = psutil.Process(server.process.pid)
        assert not any(child.net_connections("all") for child in root.children(recursive=True))
        assert {connection.laddr.port for connection in root.net_connections()} == {server.http.base_url.port}
