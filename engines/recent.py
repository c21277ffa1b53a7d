"""A cache that forgets what was used longest ago."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    def __init__(self, capacity_bytes: int) -> None:
        self._room = capacity_bytes
        self._capacity = capacity_bytes
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()  # with their sizes
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Value, num_bytes: int) -> None:
        with self._lock:
            if num_bytes > self._capacity:
                return
            if key in self._entries:
                self._room += self._entries.pop(key)[1]
            self._entries[key] = value, num_bytes
            self._room -= num_bytes
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1][1]
