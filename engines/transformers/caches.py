"""transformers' caches, with attention layers that grow in place and can be cut back to any length."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

SPARE_TOKENS = 64


class GrowingLayer(DynamicLayer):
    """The library's own copies itself whole for each new token, and forgets what has left the window."""

    keys: Any  # [1, heads, length, head], as the values are
    values: Any

    def __init__(self, window: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.window, self.is_sliding = window, window is not None
        self._rooms: list[Tensor] = []  # of which keys and values are the start
        self._length = 0

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = key_states, value_states
        first, start, end = self._first_visible(), self._length, self._length + keys.shape[2]
        if not self._rooms or end > self._rooms[0].shape[2]:
            rooms = [
                new.new_empty(*new.shape[:2], end + SPARE_TOKENS, new.shape[3]) for new in (keys, values)
            ]
            for room, old in zip(rooms, self._rooms, strict=False):
                room[:, :, :start] = old[:, :, :start]
            self._rooms, self.is_initialized = rooms, True
        self._rooms[0][:, :, start:end], self._rooms[1][:, :, start:end] = keys, values
        self.cut(end)
        return (self.keys[:, :, first:], self.values[:, :, first:]) if first else (self.keys, self.values)

    def cut(self, length: int) -> None:
        if self._rooms:
            self._length = length
            self.keys, self.values = (room[:, :, :length] for room in self._rooms)

    def copy(self, length: int) -> "GrowingLayer":
        layer = GrowingLayer(self.window)
        if self._rooms:
            layer.update(self.keys[:, :, :length], self.values[:, :, :length])
        return layer

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self._first_visible()
        return self._length + query_length - first, first

    def _first_visible(self) -> int:
        return max(self._length - self.window + 1, 0) if self.window else 0


def new_cache(text_config: Any) -> Any:
    """Layers of other kinds, such as recurrent ones, stay the library's."""
    cache = DynamicCache(config=text_config)
    for index, layer in enumerate(cache.layers):
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
            cache.layers[index] = GrowingLayer(getattr(layer, "sliding_window", None))
    return cache


def num_bytes(cache: Any) -> int:
    """Of what grows with the tokens, or with the media."""
    held = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    return sum(tensor.nbytes for tensor in held if isinstance(tensor, Tensor))
