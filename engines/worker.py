"""The engine's process: one thread reads the server's messages, a pool prepares requests, and one steps."""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from sightserve.engines import pipes
from sightserve.engines.allocator import release_free_pages
from sightserve.engines.contract import Failed, Load, Request
from sightserve.engines.cores import limit_threads
from sightserve.engines.decoding import trial
from sightserve.engines.decoding.choice import Choice
from sightserve.engines.decoding.step_loop import StepLoop
from sightserve.engines.errors import StartupError, for_users
from sightserve.engines.intake import Intake
from sightserve.engines.kv_memory import MIB
from sightserve.engines.loading import load_model
from sightserve.engines.options import EngineOptions
from sightserve.engines.reports import Ready, Report

INTAKE_THREADS = 16  # most of them wait for the sandbox, and should not keep a short text waiting
# A chunk costs the server and the client more than it shows anyone, where tokens come faster than this.
TEXT_INTERVAL_SECONDS = 0.02
RELEASE_INTERVAL_SECONDS = 3
PULSE_INTERVAL_SECONDS = 0.5
# llguidance recurses along a grammar's references, and an overflow would take every request with it.
# This is many times the stack on which each has been tried. Only the part in use costs memory.
STACK_BYTES = 256 * MIB

log = logging.getLogger("sightserve.engines.worker")


class Worker:
    def __init__(self, inbound: IO[bytes], outbound: IO[bytes]) -> None:
        self._inbound, self._outbound = inbound, outbound
        self._sending = threading.Lock()
        self._pool = ThreadPoolExecutor(INTAKE_THREADS)
        self._intake: Intake
        self._loop: StepLoop | None = None
        self._pulse_due = 0.0
        # The id of a request to cancel, or the choices of a new one.
        self._inbox: queue.SimpleQueue[str | list[Choice]] = queue.SimpleQueue()
        self._preparing: set[str] = set()
        self._handing_over = threading.Lock()

    def serve(self) -> None:
        options: EngineOptions = pipes.receive(self._inbound)
        threading.Thread(target=_then_exit, args=[self._read], daemon=True).start()
        limit_threads(options.threads)
        trial.warm_up()
        try:
            pictures, runner = load_model(options, self._pulse)
            self._intake = Intake(pictures, runner.traits)
            pictures.warm_up()
        except StartupError as error:
            pipes.send(self._outbound, error)
            return
        pipes.send(self._outbound, Ready(self._intake.info, pictures.family.folder, runner.traits.uses_gpu))

        loop = self._loop = StepLoop(runner, options.encoder_cache_mb * MIB)
        text_due, release_due, reported = 0.0, 0.0, Load()
        while True:
            owes_report = self._take_mail(loop)
            events = loop.step() if loop.has_work else []
            if (now := time.monotonic()) >= text_due:
                events, text_due = events + loop.take_text(), now + TEXT_INTERVAL_SECONDS
            if now >= release_due:
                release_free_pages()
                release_due = now + RELEASE_INTERVAL_SECONDS
            if events or owes_report or loop.load != reported:
                reported = loop.load
                self._send(Report(events, loop.take_vitals()))

    def _pulse(self) -> None:
        if self._loop and (now := time.monotonic()) >= self._pulse_due:
            self._pulse_due = now + PULSE_INTERVAL_SECONDS
            self._send(Report([], self._loop.take_vitals()))

    def _take_mail(self, loop: StepLoop) -> bool:
        """Returns whether there was an id among it."""
        is_idle, has_id = not loop.has_work, False
        while is_idle or not self._inbox.empty():
            is_idle = False
            message = self._inbox.get()
            if isinstance(message, str):
                loop.cancel(message)
                has_id = True
            else:
                loop.add(message)
        return has_id

    def _read(self) -> None:
        while message := pipes.receive(self._inbound):
            with self._handing_over:
                if isinstance(message, Request):
                    self._preparing.add(message.id)
                    self._pool.submit(self._prepare, message)
                else:
                    self._preparing.discard(message)
                    self._inbox.put(message)

    def _prepare(self, request: Request) -> None:
        if request.id not in self._preparing:
            return
        try:
            accepted, choices = self._intake.prepare(request, lambda: request.id in self._preparing)
            self._send(Report([(request.id, accepted)]))
        except BaseException as error:  # as a panic in Rust is
            choices = []
            self._send(Report([(request.id, Failed(for_users(error)))]))
        with self._handing_over:
            if request.id in self._preparing:
                self._preparing.remove(request.id)
                self._inbox.put(choices)

    def _send(self, report: Report) -> None:
        with self._sending:
            pipes.send(self._outbound, report)


def _then_exit(duty: Callable[[], None]) -> None:
    try:
        duty()
    except Exception:
        log.exception("The engine failed")
    os._exit(1)  # without waiting for the other threads, which may be deep in a long computation


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=_then_exit, args=[Worker(*pipes.become_child()).serve])
    thread.start()
    thread.join()
