"""The events of a request that wait to be sent to the front. Only text ever waits, and never the first."""

import asyncio
from dataclasses import replace

from sightserve.engines.contract import Delta, Event


class Pile:
    def __init__(self) -> None:
        self._events: dict[object, Event] = {}  # a choice's text is under its number
        self._is_due = asyncio.Event()
        self._text_due_at = 0.0

    def add(self, event: Event, gap_seconds: float) -> None:
        """If it is text, any more of it then waits for that long."""
        if not isinstance(event, Delta):
            self._events[object()] = event
            self._is_due.set()
            return
        if not self._events:  # or else they are due already
            loop = asyncio.get_running_loop()
            due_at = max(loop.time(), self._text_due_at)
            loop.call_at(due_at, self._is_due.set)
            self._text_due_at = due_at + gap_seconds
        if isinstance(held := self._events.get(event.choice), Delta):  # so that it makes one chunk
            event = replace(event, text=held.text + event.text, logprobs=held.logprobs + event.logprobs)
        self._events[event.choice] = event

    async def take(self) -> list[Event]:
        while True:
            await self._is_due.wait()
            self._is_due.clear()
            if self._events:
                events, self._events = self._events, {}
                return list(events.values())
