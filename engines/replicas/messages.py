"""What a replica tells the front."""

from collections import Counter
from typing import NamedTuple

from sightserve.engines.contract import Event, Load, Tally


class Standing(NamedTuple):
    """How a replica's engine is doing."""

    replica: str
    taken_at: float  # by the replica's own clock, to tell which of two is newer
    kind: str  # as in `Ready`
    load: Load | None
    kv_usage: float
    totals: Counter[Tally]


class Parcel(NamedTuple):
    """The events of one request that have piled up."""

    events: list[Event]
    standing: Standing | None  # with the last, so that metrics are never behind a reply
