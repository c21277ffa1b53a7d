"""The limits that a container or a service manager has put on this process."""

from collections.abc import Iterator
from pathlib import Path

OWN_GROUPS, ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limits() -> list[int]:
    """In bytes."""
    return [size for (size,) in _limits("memory", v2=["memory.max"], v1=["memory.limit_in_bytes"])]


def cpu_quotas() -> list[float]:
    """In processors' worth of time."""
    limits = _limits("cpu", v2=["cpu.max"], v1=["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return [quota / period for quota, period in limits]


def _limits(controller: str, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """The numbers in those files, for our group and those above. A container may see its own as the root."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root, names = (ROOT / controller, v1) if controllers else (ROOT, v2)
        group = Path(path.lstrip("/"))
        for level in [group, *group.parents]:
            try:
                numbers = [int(word) for name in names for word in (root / level / name).read_text().split()]
            except (OSError, ValueError):  # absent, or "max"
                continue
            if numbers and min(numbers) >= 0:  # version 1 writes no limit as -1
                yield numbers
