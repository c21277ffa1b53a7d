"""Embeddings of encoded tiles, bounded in bytes."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sightserve.engines.decoding.sequence import Sequence
from sightserve.engines.tiles import Floats, Span, Tile

TileKey = tuple[str, bytes]  # cache scope, and the digest of the pixels


@dataclass
class _Entry:
    num_bytes: int
    embeddings: Floats | None = None  # None while room is merely reserved


class EncoderCache:
    def __init__(self, capacity_bytes: int, hidden_size: int) -> None:
        self._capacity = capacity_bytes
        self._row_bytes = 4 * hidden_size
        self._entries: OrderedDict[TileKey, _Entry] = OrderedDict()  # least recently used first
        self._pins: dict[Sequence, set[Span]] = {}

    @property
    def num_bytes(self) -> int:
        return sum(entry.num_bytes for entry in self._entries.values())

    def pin(self, sequence: Sequence, spans: list[Span]) -> bool:
        """Hold room for all of these tiles, or for none: partial holds could wait on each other for ever."""
        if self._pins.get(sequence, set()).issuperset(spans):
            return True
        held = {key for owner, pinned in self._pins.items() for key in _tiles(owner, pinned)}
        sizes = {key: tile.num_rows * self._row_bytes for key, tile in _tiles(sequence, spans).items()}
        needed = {key: self._entries[key].num_bytes for key in held} | sizes
        # What is larger than the whole cache gets it to itself.
        if held and sum(needed.values()) > self._capacity:
            return False
        self._pins.setdefault(sequence, set()).update(spans)
        for key, size in sizes.items():
            self._entries.setdefault(key, _Entry(size))
            self._entries.move_to_end(key)
        excess = self.num_bytes - self._capacity
        for key in [key for key in self._entries if key not in needed]:
            if excess <= 0:
                break
            excess -= self._entries.pop(key).num_bytes
        return True

    def unpin(self, sequence: Sequence, before: int | None = None) -> None:
        """Let go of the sequence's spans that end by `before`, or of all."""
        spans = self._pins.pop(sequence, set())
        if before is not None and (ahead := {span for span in spans if span.end > before}):
            self._pins[sequence] = ahead

    def missing(self, sequence: Sequence, span: Span) -> dict[TileKey, Tile]:
        tiles = _tiles(sequence, [span])
        return {key: tile for key, tile in tiles.items() if not self.has(key)}

    def has(self, key: TileKey) -> bool:
        return key in self._entries and self._entries[key].embeddings is not None

    def store(self, key: TileKey, embeddings: Floats) -> None:
        self._entries[key].embeddings = embeddings

    def embeddings(self, sequence: Sequence, span: Span) -> Floats:
        """[positions of the span, hidden]"""
        stored = [self._entries[sequence.cache_scope, tile.key].embeddings for tile in span.tiles]
        rows: Floats = np.concatenate(stored)[span.rows]  # type: ignore[arg-type]
        return rows


def _tiles(sequence: Sequence, spans: Iterable[Span]) -> dict[TileKey, Tile]:
    return {(sequence.cache_scope, tile.key): tile for span in spans for tile in span.tiles}
