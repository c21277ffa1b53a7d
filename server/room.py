"""An amount of memory, or of turns, that requests wait their turn for."""

import asyncio
from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass, field

PIXEL_BYTES_PER_TOKEN = 12_288  # in SmolVLM's tiles, which are the largest for their tokens


@dataclass(eq=False)
class Place:
    size: int
    rank: tuple[int, ...] = ()  # lower goes first
    is_granted: asyncio.Event = field(default_factory=asyncio.Event)


class Room:
    def __init__(self, capacity: Callable[[], int]) -> None:
        """The capacity follows the number of replicas."""
        self._capacity = capacity
        self._inside: set[Place] = set()
        self._waiting: list[Place] = []

    async def enter(self, place: Place) -> None:
        """What is larger than the room gets it to itself. Call `leave` however this ends."""
        insort(self._waiting, place, key=lambda other: other.rank)
        self._let_in()
        await place.is_granted.wait()

    def resize(self, place: Place, size: int) -> None:
        place.size = size
        self._let_in()

    def leave(self, place: Place) -> None:
        self._inside.discard(place)
        if place in self._waiting:
            self._waiting.remove(place)
        self._let_in()

    def _let_in(self) -> None:
        free = self._capacity() - sum(place.size for place in self._inside)
        while self._waiting and (not self._inside or self._waiting[0].size <= free):
            self._inside.add(place := self._waiting.pop(0))
            free -= place.size
            place.is_granted.set()
