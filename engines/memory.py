"""Seeing that memory will not be enough, or was not."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from sightserve.engines.errors import StartupError

OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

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
    return min([psutil.virtual_memory().total, *_cgroup_limits()]) + psutil.swap_memory().total


def _cgroup_limits() -> Iterator[int]:
    """Of our group and those above it. A container may see only its own, as the root."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controller, path = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            group = Path(path.lstrip("/"))
            for file in (CGROUP_ROOT / controller / level / name for level in [group, *group.parents]):
                try:
                    yield int(file.read_text())
                except (OSError, ValueError):  # absent, or "max"
                    continue
