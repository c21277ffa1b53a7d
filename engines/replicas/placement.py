"""Which replica gets a request: the one that holds its cache, unless that is too far ahead in load."""

import itertools
from collections import Counter
from collections.abc import Collection

from sightserve.engines.contract import Request
from sightserve.engines.recent import Recent

REMEMBERED_KEYS = 100_000
GREATEST_LEAD = 1 / 8  # of a replica's slots


class Placement:
    """`keys` are what `affinity.keys_of` gives."""

    def __init__(self, slots: int) -> None:
        self._greatest_lead = max(GREATEST_LEAD * slots, 1)
        self._homes = Recent[str](REMEMBERED_KEYS)
        self._answers, self._live_answers = Counter[str](), Counter[str]()
        self._last_turn = Counter[str]()
        self._turns = itertools.count(1)

    def choose(self, request: Request, keys: list[bytes], replicas: Collection[str]) -> str:
        # A batch's lines give way to live requests, so only other lines count them as load.
        load = self._answers if request.is_background else self._live_answers
        # Equals take turns, so that a quiet server still uses every cache.
        least = min(replicas, key=lambda name: (load[name], self._answers[name], self._last_turn[name]))
        home = next(filter(None, map(self._homes.get, keys)), None)
        if home and home in replicas and load[home] - load[least] < self._greatest_lead:
            return home
        self._last_turn[least] = next(self._turns)
        return least

    def enter(self, request: Request, keys: list[bytes], replica: str) -> None:
        self._count(request, replica, request.num_choices)
        self._homes.put(keys[0], replica, 1)

    def leave(self, request: Request, replica: str) -> None:
        self._count(request, replica, -request.num_choices)

    def _count(self, request: Request, replica: str, answers: int) -> None:
        self._answers[replica] += answers
        if not request.is_background:
            self._live_answers[replica] += answers
