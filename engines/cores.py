"""How many processors there are to use. Libraries count the machine's, even in a container that gets two."""

import math
import os
from pathlib import Path

import psutil

from sightserve.engines import cgroups

PROCESSORS = Path("/sys/devices/system/cpu")

# Torch obeys MKL's over OpenMP's, and Numba only its own.
_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")


def usable_cores() -> int:
    """Those that we may run on, or fewer where a quota pays for fewer."""
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, cgroups.cpu_quotas())])


def thread_limit() -> int | None:
    """For computing. None where the whole machine is ours, since each library then knows its best."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked)
    ours = min(usable_cores(), len(set(map(_physical_core, os.sched_getaffinity(0)))))
    return None if ours == psutil.cpu_count(logical=False) else ours


def limit_threads(chosen: int | None) -> None:
    """For this process and its children. Call it before torch or Numba is imported."""
    if limit := chosen or thread_limit():
        for name in _VARIABLES:
            if chosen or not os.environ.get(name):
                os.environ[name] = str(limit)


def _physical_core(processor: int) -> str:
    """Two threads on one core would only wait for the same vector units."""
    try:
        return (PROCESSORS / f"cpu{processor}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(processor)
