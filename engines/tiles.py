"""A prompt after tokenising: token ids, and spans whose embeddings come from encoded tiles."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sightserve.engines.arrays import HOST, Array, Arrays

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]

# A token id or, at a position that an image fills, the digest of its span. Two prompts therefore
# start with equal tokens only if they start with the same text and the same pixels.
Token = int | bytes


def ids_of(tokens: list[Token]) -> list[int]:
    """Any id will do where an image's embeddings are going to be written."""
    return [token if isinstance(token, int) else 0 for token in tokens]


@dataclass(frozen=True)
class PixelScale:
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def apply(self, values: Array, arrays: Arrays = HOST) -> None:
        """To [crops, 3, height, width] floats from 0 to 255."""
        values /= 255
        values -= arrays.put(np.array(self.mean, np.float32))[:, None, None]
        values /= arrays.put(np.array(self.deviation, np.float32))[:, None, None]


@dataclass(eq=False)
class Tile:
    """What the vision encoder takes in one go: one crop, or all crops of an image if it insists."""

    pixels: NDArray[np.uint8] | Floats  # [crops, height, width, 3], from 0 to 255
    scale: PixelScale
    num_rows: int  # embeddings that come out
    canvas: tuple[int, int] | None = None  # height and width that several crops were cut from
    key: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.pixels = np.ascontiguousarray(self.pixels)  # type: ignore[assignment]
        digest = hashlib.sha256(repr((self.pixels.shape, self.pixels.dtype, self.canvas)).encode())
        digest.update(self.pixels.data)
        self.key = digest.digest()

    def pixel_values(self) -> Floats:
        """Normalised, as [crops, 3, height, width]."""
        values = self.pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        self.scale.apply(values)
        return values


@dataclass(eq=False)
class Span:
    """Consecutive positions, filled from a few tiles."""

    tiles: list[Tile]
    rows: Indices  # for each position, a row of the tiles' embeddings laid end to end
    start: int = 0

    @classmethod
    def of(cls, tile: Tile) -> "Span":
        return cls([tile], np.arange(tile.num_rows))

    @property
    def end(self) -> int:
        return self.start + len(self.rows)


Layout = list[str | Span]  # the markup and the spans that stand for a picture in the prompt


@dataclass(frozen=True, eq=False)
class Bundle:
    """A prompt's start, through its last media, for a model that cannot encode those apart from the text.

    It is computed in one step and reused whole or not at all. Only its runner opens it.
    """

    length: int
    num_media_tokens: int
    extra_tokens: int  # KV that the media take beyond their positions, as under cross-attention
    inputs: Callable[[], Mapping[str, Any]]


@dataclass
class TokenisedPrompt:
    tokens: list[Token] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    bundle: Bundle | None = None

    @property
    def num_image_tokens(self) -> int:
        return self.bundle.num_media_tokens if self.bundle else sum(len(span.rows) for span in self.spans)

    @property
    def extra_tokens(self) -> int:
        return self.bundle.extra_tokens if self.bundle else 0

    def add_span(self, span: Span) -> None:
        self.spans.append(replace(span, start=len(self.tokens)))
        digest = hashlib.sha256(b"".join(tile.key for tile in span.tiles) + span.rows.tobytes()).digest()
        self.tokens += [digest] * len(span.rows)
