"""Keeps what preparing a checkpoint gives, so that later starts need not repeat it."""

import functools
import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from sightserve.engines.errors import StartupError
from sightserve.engines.model_files import SETTINGS_FILES, weight_files

RECIPE_VERSION = 2  # raise it whenever the same checkpoint would give other graphs, profiles or logits


class Store:
    def __init__(self, checkpoint: Path, data_dir: Path) -> None:
        self.checkpoint = checkpoint
        self._data_dir = data_dir.expanduser()

    def folder(self, kind: str, name: str, fill: Callable[[Path], object]) -> Path:
        folder = self._data_dir / kind / f"{name}-{self._digest}"
        if not folder.exists():
            try:
                folder.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(f"{folder}.lock"):
                    if not folder.exists():  # another server may have been at it
                        with appearing_whole(folder) as partial:
                            fill(partial)
            except OSError as error:
                raise StartupError(
                    f"Cannot write to {folder.parent}: {error.strerror}. Set --data-dir."
                ) from error
        return folder

    @functools.cached_property
    def _digest(self) -> str:
        """Of the contents, since names and dates survive a change of weights."""
        digest = hashlib.sha256(f"{version('sightserve')} {RECIPE_VERSION}".encode())
        for path in [*weight_files(self.checkpoint), *(self.checkpoint / name for name in SETTINGS_FILES)]:
            if path.exists():
                with path.open("rb") as file:
                    digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:32]


@contextmanager
def appearing_whole(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to fill, which takes the place of `folder` if nothing goes wrong."""
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        yield partial
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
