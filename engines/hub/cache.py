"""The hub library's cache, which other programs share: a folder of links for each commit."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants, get_cached_repo_tree
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from sightserve.engines.hub.address import Address
from sightserve.engines.model_files import TOOL_TEMPLATE
from sightserve.engines.whole_folders import kept_folder


def last_whole_snapshot(address: Address) -> Path | None:
    """The main branch is noted before its files arrive, so an interrupted update must be looked past."""
    root = _root(address)
    main = (root / "refs/main").read_text() if (root / "refs/main").exists() else None
    for snapshot in sorted(root.glob("snapshots/*"), key=lambda s: (s.name != main, -s.stat().st_mtime)):
        try:
            names = [file.path for file in get_cached_repo_tree(address.repository, revision=snapshot.name)]
        except CachedRepoTreeNotFoundError:  # programs that fetch single files keep no list
            names = _files(address, snapshot)
        # Earlier releases did not fetch the template for tools, and a model runs without it.
        needed = set(address.needs(names)) - {address.subfolder + TOOL_TEMPLATE}
        if needed and all((snapshot / name).exists() for name in needed):
            return snapshot
    return None


def remove_abandoned_downloads(address: Address) -> None:
    """A killed download leaves a file that the library neither goes on with nor removes."""
    root = _root(address)
    for file in root.glob("blobs/*.*.incomplete"):
        writers_lock = root.parent / ".locks" / root.name / f"{file.name.partition('.')[0]}.lock"
        with suppress(OSError), FileLock(writers_lock, timeout=0):
            file.unlink()


def without_links(address: Address, snapshot: Path, downloads: Path) -> Path:
    """ONNX Runtime refuses weights whose link leaves the graph's folder."""

    def fill(folder: Path) -> None:
        for name in address.needs(_files(address, snapshot)):
            source, target = (snapshot / name).resolve(), folder / name.removeprefix(address.subfolder)
            target.parent.mkdir(exist_ok=True)
            try:
                os.link(source, target)
            except OSError:  # on another disk
                shutil.copyfile(source, target)

    return kept_folder(downloads / f"{address}/{snapshot.name}".replace("/", "--"), fill)


def _root(address: Address) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models/{address.repository}".replace("/", "--")


def _files(address: Address, snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in (snapshot / address.subfolder).rglob("*")]
