"""Bounds the answers and the bytes of open requests, and tells those who do not fit when to come back."""

import time
from collections import deque
from dataclasses import dataclass, field

from sightserve.engines.errors import RequestError

LONGEST_WAIT_SECONDS = 60  # OpenAI's SDKs do not wait for much longer
RECENT_DEPARTURES = 64


class Overloaded(RequestError):
    def __init__(self, message: str, retry_seconds: float) -> None:
        super().__init__(message, code="server_overloaded")
        self.retry_seconds = retry_seconds


@dataclass
class Held:
    answers: int = 0
    num_bytes: int = 0


class Admission:
    def __init__(self, most: Held) -> None:
        self.most, self.live, self.background = most, Held(), Held()
        self._departures = deque[float](maxlen=RECENT_DEPARTURES)
        self._busy_since = self._promised_until = time.monotonic()

    def check(self, own: Held, more: Held) -> None:
        """Whatever the limits on one request allow may run alone."""
        live, most = self.live, self.most
        if not live.answers:
            self._busy_since = time.monotonic()
            self._departures.clear()
        if more.answers and live.answers > own.answers and live.answers + more.answers > most.answers:
            wait = self._promise(live.answers + more.answers - most.answers)
            raise Overloaded("The server's queue is full. Try again later.", wait)
        if (
            more.num_bytes
            and live.num_bytes > own.num_bytes
            and live.num_bytes + more.num_bytes > most.num_bytes
        ):
            raise Overloaded("The server holds as much media as it can. Try again later.", self._promise(1))

    def count_departure(self) -> None:
        if len(self._departures) == RECENT_DEPARTURES:
            self._busy_since = self._departures[0]
        self._departures.append(time.monotonic())

    def _promise(self, places: int) -> float:
        """How long that many places take to come free at the recent pace, after those promised to others."""
        now = time.monotonic()
        pace = (now - self._busy_since) / max(len(self._departures), 1)
        longest = min(self.live.answers * pace, LONGEST_WAIT_SECONDS)  # by then the queue would be empty
        self._promised_until = min(max(self._promised_until, now) + places * pace, now + longest)
        return self._promised_until - now


@dataclass
class Ticket:
    """What one request holds. A batch has bounds of its own, so its lines are only counted."""

    admission: Admission
    is_background: bool = False
    _own: Held = field(default_factory=Held)

    def check(self, answers: int = 0, num_bytes: int = 0) -> None:
        if not self.is_background:
            self.admission.check(self._own, Held(answers, num_bytes))

    def take(self, answers: int = 0, num_bytes: int = 0) -> None:
        self.check(answers, num_bytes)
        self._add(answers, num_bytes)

    def finish_answer(self) -> None:
        self._add(-1, 0)
        if not self.is_background:
            self.admission.count_departure()

    def drop_answers(self) -> None:
        self._add(-self._own.answers, 0)

    def give_back(self) -> None:
        self._add(-self._own.answers, -self._own.num_bytes)

    def _add(self, answers: int, num_bytes: int) -> None:
        for held in (self._own, self.admission.background if self.is_background else self.admission.live):
            held.answers += answers
            held.num_bytes += num_bytes
