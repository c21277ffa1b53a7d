"""Folders that appear whole or not at all, whoever else is making them and however that ends."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from sightserve.engines.errors import StartupError

Fill = Callable[[Path], object]

log = logging.getLogger(__name__)


def kept_folder(folder: Path, fill: Fill) -> Path:
    """One of the data folder's, made if need be. What killed processes left beside it is cleared away."""
    try:
        for partial in folder.parent.glob(".*.partial"):
            with suppress(OSError), _claimed(partial, wait=False):
                pass
        make_whole(folder, fill)
    except OSError as error:
        raise StartupError(f"Cannot write to {folder.parent}: {error.strerror}. Set --data-dir.") from error
    return folder


def make_whole(folder: Path, fill: Fill) -> bool:
    """False if something is there already, or was put there while we waited for our turn."""
    if _is_taken(folder):
        return False
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _claimed(folder.with_name(f".{folder.name}.partial"), wait=True) as partial:
        if _is_taken(folder):
            return False
        partial.mkdir()
        fill(partial)
        for path in [*partial.rglob("*"), partial]:
            _flush(path)  # or a power cut could leave the new name over empty files
        partial.rename(folder)
    return True


def _is_taken(folder: Path) -> bool:
    return folder.exists() and (folder.is_file() or any(folder.iterdir()))


@contextmanager
def _claimed(partial: Path, wait: bool) -> Iterator[Path]:
    """Nothing is at the path on entering, or after leaving."""
    lock = FileLock(f"{partial}.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        if not wait:
            raise
        log.info("Waiting for another process that is writing to %s", partial.parent)
        lock.acquire()
    try:
        shutil.rmtree(partial, ignore_errors=True)
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
