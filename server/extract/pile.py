"""The documents that files and folders stand for, and their names in the table."""

import errno
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sightserve.server.extract.problems import DocumentError

SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .hif .jfif .jpe .jpeg .jpg .pdf .png .tif .tiff .webp".split()
)
LITTER = frozenset(["$recycle.bin", "@eadir", "__macosx", "desktop.ini", "thumbs.db"])
DEAD_LINK = (errno.ENOENT, errno.ELOOP)
LARGEST_MB = 256


class Document(NamedTuple):
    path: str
    fault: str | None = None  # if it could not even be looked at

    def read(self) -> bytes:
        if self.fault:
            raise DocumentError(self.fault)
        try:
            with Path(self.path).open("rb") as file:
                data = file.read(LARGEST_MB * 2**20 + 1)
        except OSError as error:
            raise DocumentError(f"Cannot read the file: {error.strerror}.") from error
        if not 0 < len(data) <= LARGEST_MB * 2**20:
            raise DocumentError(f"The file is {f'larger than {LARGEST_MB} MB' if data else 'empty'}.")
        return data


class Pile:
    """Each document once, by its real path: in the order given, and by name within a folder."""

    def __init__(self, paths: Iterable[str], own_files: Iterable[Path]) -> None:
        self.documents: dict[str, Document] = {}
        self.folders: set[str] = set()  # the real paths of those that were listed
        self.skipped: set[str] = set()
        own = {os.path.realpath(path) for path in own_files}
        pending = [(path, True) for path in paths][::-1]
        while pending:
            path, is_named = pending.pop()
            if (real := os.path.realpath(path)) in own or real in self.folders or real in self.documents:
                continue
            try:
                with os.scandir(path) as entries:
                    inner = [entry.path for entry in entries if not _is_litter(entry.name)]
            except OSError as error:
                self._add(real, Path(path), is_named, error)
            else:
                self.folders.add(real)
                pending += [(path, False) for path in sorted(inner, reverse=True)]

    def _add(self, real: str, path: Path, is_named: bool, why_not_listed: OSError) -> None:
        is_wanted = is_named or path.suffix.lower() in SUFFIXES
        if why_not_listed.errno == errno.ENOTDIR and is_wanted and (is_named or path.is_file()):
            self.documents[real] = Document(str(path))
            self.skipped.discard(real)
        elif why_not_listed.errno == errno.ENOTDIR or (why_not_listed.errno in DEAD_LINK and not is_wanted):
            self.skipped.add(real)
        else:
            self.documents[real] = Document(str(path), f"Cannot open it: {why_not_listed.strerror}.")


def name_of(path: str, table_folder: Path) -> str:
    """Relative to the table where it can be, so that both can be moved, and the run made from anywhere."""
    whole = Path(path).absolute()
    if ".." in whole.parts:  # only the disk knows what is above a link
        whole = Path(os.path.realpath(whole.parent), whole.name)
    name = str(whole.relative_to(table_folder) if whole.is_relative_to(table_folder) else whole)
    return os.fsencode(name).replace(rb"\x", rb"\x5cx").decode(errors="backslashreplace")


def real_path_of(name: str, table_folder: Path) -> str:
    spelling = name.encode(errors="replace")
    path = re.sub(rb"\\x(5c|[89a-f][0-9a-f])", lambda escape: bytes([int(escape[1], 16)]), spelling)
    return os.path.realpath(table_folder / os.fsdecode(path.replace(b"\0", b"")))


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in LITTER
