"""What the front knows of the replicas, past and present."""

import logging
from collections import Counter

from sightserve.engines.contract import Load, Tally
from sightserve.engines.replicas.messages import Standing

log = logging.getLogger(__name__)


class Roster:
    def __init__(self, kind: str) -> None:
        self.totals = Counter[Tally]()  # with those of replicas that have gone
        self.serving: dict[str, Standing] = {}
        self._kind = kind
        self._last: dict[str, Standing] = {}

    @property
    def load(self) -> Load | None:
        loads = [standing.load for standing in self.serving.values() if standing.load]
        return Load(*map(sum, zip(*loads, strict=True))) if loads else None

    @property
    def kv_usage(self) -> float:
        return sum(standing.kv_usage for standing in self.serving.values()) / max(len(self.serving), 1)

    def hear_from_all(self, standings: list[Standing]) -> None:
        """Only this adds a replica, since one that Serve is retiring still finishes its requests."""
        for name in self.serving.keys() - {standing.replica for standing in standings}:
            self.strike(name)
        for standing in standings:
            name, kind = standing.replica, standing.kind
            if kind != self._kind and name not in self._last:
                log.error("Replica %s is not used: it runs %s, not %s.", name, kind, self._kind)
            is_news = self.hear(standing)
            if is_news and standing.load and kind == self._kind and name not in self.serving:
                self.serving[name] = standing
                log.info("Replica %s is ready, which makes %d", name, len(self.serving))

    def hear(self, standing: Standing) -> bool:
        """False if something newer has overtaken it."""
        name, last = standing.replica, self._last.get(standing.replica)
        if last and last.taken_at > standing.taken_at:
            return False
        self._last[name] = standing
        self.totals += standing.totals - last.totals if last else standing.totals
        if standing.load is None:
            self.strike(name)
        elif name in self.serving:
            self.serving[name] = standing
        return True

    def strike(self, name: str) -> None:
        if self.serving.pop(name, None):
            log.warning("Replica %s has stopped serving, which leaves %d", name, len(self.serving))
