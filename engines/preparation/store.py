"""Keeps what preparing a checkpoint gives, so that later starts need not repeat it."""

import functools
import hashlib
from importlib.metadata import version
from pathlib import Path

from sightserve.engines.model_files import SETTINGS_FILES, weight_files
from sightserve.engines.whole_folders import Fill, kept_folder

RECIPE_VERSION = 2  # raise it whenever the same checkpoint would give other graphs, profiles or logits


class Store:
    def __init__(self, checkpoint: Path, data_dir: Path) -> None:
        self.checkpoint = checkpoint
        self._data_dir = data_dir.expanduser()

    def folder(self, kind: str, name: str, fill: Fill) -> Path:
        return kept_folder(self._data_dir / kind / f"{name}-{self._digest}", fill)

    @functools.cached_property
    def _digest(self) -> str:
        """Of the contents, since names and dates survive a change of weights."""
        digest = hashlib.sha256(f"{version('sightserve')} {RECIPE_VERSION}".encode())
        for path in [*weight_files(self.checkpoint), *(self.checkpoint / name for name in SETTINGS_FILES)]:
            if path.exists():
                with path.open("rb") as file:
                    digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:32]
