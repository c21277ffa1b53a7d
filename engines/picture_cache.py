"""The tiles of recent pictures, so that a further question does not decode and resize them again."""

import hashlib
from collections.abc import Callable, Hashable

from sightserve.engines.prompt import Media
from sightserve.engines.recent import Recent
from sightserve.engines.tiles import Layout, Span

CAPACITY_BYTES = 64 << 20


class PictureCache:
    def __init__(self) -> None:
        self._layouts = Recent[Layout](CAPACITY_BYTES)

    def layout(self, scope: Hashable, picture: Media, make: Callable[[], Layout]) -> Layout:
        key = scope, picture.detail, hashlib.sha256(picture.data).digest()
        layout = self._layouts.get(key) or make()
        tiles = [tile for item in layout if isinstance(item, Span) for tile in item.tiles]
        self._layouts.put(key, layout, sum(tile.pixels.nbytes for tile in tiles))
        return layout
