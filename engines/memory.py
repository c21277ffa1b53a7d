"""Seeing that memory will not be enough, or was not."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from sightserve.engines import cgroups
from sightserve.engines.errors import StartupError

# Torch, ONNX Runtime, CUDA, C++, the loader and the system each have their own words, and no common class.
_EXHAUSTED = re.compile(
    r"out of memory|(can't|cannot|failed to) allocate memory|bad_alloc|ALLOC_FAILED|failed to map segment",
    re.IGNORECASE,
)


class MemoryShortage(StartupError):
    """Unlike other failures of a precision, this one would only be worse in the next one up."""


def require_room(weight_bytes: float, precision: str | None) -> None:
    """`weight_bytes` is the least that they could take. An ONNX folder has no other `precision` to offer."""
    if weight_bytes > (limit := _limit()):
        kind = f" in {precision}" if precision else ""
        lower = "" if precision in (None, "int4") else ", a lower --precision"
        raise MemoryShortage(
            f"The weights need over {weight_bytes / 1e9:,.1f} GB of memory{kind}, and only "
            f"{limit / 1e9:,.1f} GB can be had here: use a smaller model{lower} or more memory."
        )


@contextmanager
def noticing_shortage(activity: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, MemoryShortage):
            if isinstance(cause, MemoryError) or _EXHAUSTED.search(str(cause)):
                kind = "The GPU's memory" if re.search("CUDA|CUBLAS|CUDNN", str(cause)) else "Memory"
                raise MemoryShortage(f"{kind} ran out while {activity}: {advice}.") from error
            cause = cause.__cause__
        raise


def _limit() -> int:
    """All that this process could get, were every other to give way and all swap be open to it."""
    return min([psutil.virtual_memory().total, *cgroups.memory_limits()]) + psutil.swap_memory().total
