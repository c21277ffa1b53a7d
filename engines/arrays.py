"""Arithmetic on logits, wherever a runner leaves them.

NumPy and torch index and broadcast alike. What they spell differently is here, so that sampling is
written once and runs on the host or on a GPU.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any  # NumPy's or torch's


class Arrays:
    """NumPy, on the host."""

    library: ModuleType = np  # for `amax`, `exp`, `isfinite` and `where`
    rows_at_once = 4  # more would not stay in the processor's cache

    def put(self, array: NDArray[Any]) -> Array:
        """Does not wait for work in flight."""
        return array

    def get(self, array: Array) -> NDArray[Any]:
        """Waits for it."""
        return np.asarray(array)

    def stack(self, rows: Sequence[Array], length: int, width: int) -> Array:
        """A copy of each row's first `length` numbers, filled up to `width` with minus infinity."""
        stacked = np.empty((len(rows), width), np.float32)
        stacked[:, length:] = -np.inf
        for target, row in zip(stacked, rows, strict=True):
            target[:length] = row[:length]
        return stacked

    def copy(self, array: Array) -> Array:
        return array.copy()

    def hide(self, scores: Array, where: Array) -> None:
        np.putmask(scores, where, -np.inf)

    def kth_largest(self, values: Array, ranks: list[int]) -> Array:
        """[rows, width] -> [rows, 1]"""
        return np.array([[np.partition(row, -k)[-k]] for row, k in zip(values, ranks, strict=True)])

    def check(self) -> None:
        """Raises if a fault has left the device unable to compute."""


HOST = Arrays()
