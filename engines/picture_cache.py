"""The tiles of recent pictures, so that a further question does not decode and resize them again."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

from sightserve.engines.prompt import Media
from sightserve.engines.tiles import Layout, Span

CAPACITY_BYTES = 64 << 20


class PictureCache:
    def __init__(self, capacity_bytes: int = CAPACITY_BYTES) -> None:
        self._capacity = capacity_bytes
        self._layouts: OrderedDict[Hashable, Layout] = OrderedDict()  # least recently used first
        self._num_bytes = 0
        self._lock = threading.Lock()

    def layout(self, scope: Hashable, picture: Media, make: Callable[[], Layout]) -> Layout:
        key = scope, picture.detail, hashlib.sha256(picture.data).digest()
        layout = self._layouts.get(key) or make()
        with self._lock:
            self._num_bytes += _size(layout) - _size(self._layouts.pop(key, []))
            self._layouts[key] = layout
            while self._num_bytes > self._capacity:
                self._num_bytes -= _size(self._layouts.popitem(last=False)[1])
        return layout


def _size(layout: Layout) -> int:
    return sum(tile.pixels.nbytes for item in layout if isinstance(item, Span) for tile in item.tiles)
