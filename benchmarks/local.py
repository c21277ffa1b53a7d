"""A server of the script's own, started as the tests start theirs."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from serving import TINY, Server, data_url, file_bytes, image, processes_of, text, wait_until

__all__ = [
    "TINY",
    "Server",
    "data_url",
    "file_bytes",
    "image",
    "processes_of",
    "resident_mb",
    "text",
    "wait_until",
]


def resident_mb(server):
    """Of the server and all its processes."""
    total = 0
    for process in processes_of(server.process):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total >> 20
