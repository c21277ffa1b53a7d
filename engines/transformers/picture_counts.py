"""About how many tokens a picture takes, for the server, which cannot load the processor to ask it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sightserve.engines.contract import PictureTokens
from sightserve.engines.pictures import size_at
from sightserve.engines.prompt import Detail, Size

SIDES = [round(64 * 2 ** (step / 4)) for step in range(29)]  # to 8192


@dataclass(frozen=True)
class PictureCounts:
    table: list[list[int]]  # by height, then by width

    @classmethod
    def sampling(cls, count: PictureTokens) -> Self:
        return cls([[count((width, height), "original") for width in SIDES] for height in SIDES])

    def __call__(self, size: Size, detail: Detail) -> int:
        width, height = size_at(size, detail)
        return round(np.interp(height, SIDES, [np.interp(width, SIDES, row) for row in self.table]))
