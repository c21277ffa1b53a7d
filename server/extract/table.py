"""The output, which a later run can take up wherever this one stops.

Rows are only ever appended. Error rows that have been superseded go at the end, when a finished copy
takes the file's place.
"""

import fcntl
import os
import shutil
import sys
from codecs import BOM_UTF8
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from sightserve.server.extract.csv_format import CsvFormat
from sightserve.server.extract.jsonl_format import JsonlFormat
from sightserve.server.extract.pile import Pile, real_path_of
from sightserve.server.extract.problems import RunError, tell
from sightserve.server.extract.rows import Format, Notes, Row, Stored
from sightserve.server.extract.schema import Schema

FORMATS: dict[str, Callable[[Schema], Format]] = {
    ".csv": CsvFormat,
    ".jsonl": JsonlFormat,
    ".ndjson": JsonlFormat,
}


class PrintedTable:
    def __init__(self, schema: Schema) -> None:
        self.folder = Path.cwd()
        self.done: set[str] = set()
        self._format = JsonlFormat(schema)

    def add(self, real_path: str, row: Row) -> None:
        with _writing("the standard output"), tqdm.external_write_mode():
            _write(sys.stdout.fileno(), self._format.text_of(row, {}))


class TableFile:
    def __init__(self, path: Path, descriptor: int, schema: Schema, form: Format) -> None:
        self.folder = path.parent
        self.done: set[str] = set()  # real paths, here and below
        self._failed: dict[str, Notes] = {}
        self._path, self._descriptor, self._schema_id, self._format = path, descriptor, schema.id, form
        self._is_untidy = False
        self._lead = form.bom + form.header  # what has to come before the next row
        self._take_stock()
        self._untried = set(self._failed)
        self._as_left = _state(os.fstat(descriptor))

    def add(self, real_path: str, row: Row) -> None:
        text = self._format.text_of(row, self._failed.get(real_path, {}))
        with _writing(self._path):
            if self._has_changed():
                raise RunError(f"Another program has changed {self._path}. Run again to go on from there.")
            self._is_untidy |= real_path in self._failed
            self._untried.discard(real_path)
            size = self._path.stat().st_size
            try:
                _write(self._descriptor, self._lead + text)
                os.fsync(self._descriptor)
            except OSError:
                os.ftruncate(self._descriptor, size)
                raise
            self._lead, self._as_left = "", _state(os.fstat(self._descriptor))

    def check_place(self, waiting: Iterable[str]) -> None:
        """Paths are relative to the table, so one that was moved alone would get each row a second time."""
        if self.done and not any(map(os.path.lexists, self.done)):
            endings = {path.removeprefix(str(self.folder)) for path in self.done}
            parts = (Path(path).parts for path in waiting)
            if endings <= {"/" + "/".join(steps[at:]) for steps in parts for at in range(len(steps))}:
                raise RunError(f"{self._path} has been moved away from its documents. Move it back.")

    def tidy(self, listed_folders: Container[str]) -> None:
        """Drops each error row that other rows have replaced, or whose file has gone."""
        obsolete = {path for path in self._untried if path in listed_folders or self._has_gone(path)}
        if not (self._is_untidy or obsolete) or self._has_changed():
            return
        failures = {path: number for number, (path, row) in enumerate(self._rows()) if row.has_failed}
        good = {path for path, row in self._rows() if path in failures and not row.has_failed}
        kept = {failures[path] for path in failures if path not in good and path not in obsolete}
        draft = self._path.with_name(f".{self._path.name}.draft")
        try:
            with draft.open("w", encoding="utf-8", newline="") as file:
                shutil.copymode(self._path, draft)
                file.write(self._format.bom)
                rows = enumerate(row for _, row in self._rows())
                file.writelines(row.text for number, row in rows if number in kept or not row.has_failed)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)

    def _has_gone(self, path: str) -> bool:
        """From a folder that is still there, and with no note of the user's in its row."""
        return not (os.path.lexists(path) or any(self._failed[path].values())) and Path(path).parent.exists()

    def _take_stock(self) -> None:
        has_bom = os.pread(self._descriptor, len(BOM_UTF8), 0) == BOM_UTF8
        self._is_untidy, size = has_bom != bool(self._format.bom), 0
        for path, row in self._rows():
            size += len(row.text.encode())
            self._lead = {"\n": "", "\r": "\n"}.get(row.text[-1], self._format.newline)
            self._is_untidy |= path in self._failed or (row.has_failed and path in self.done)
            if row.has_failed:
                self._failed[path] = row.notes
            elif path:
                self.done.add(path)
        size += len(BOM_UTF8) if has_bom and size else 0
        self._is_untidy &= size > 0
        if size < self._path.stat().st_size:
            tail = self._path.read_bytes()[size:].decode(errors="replace")
            tell(f"The last row of {self._path} was unfinished, and is dropped: {tail}")
            os.ftruncate(self._descriptor, size)

    def _rows(self) -> Iterator[tuple[str, Stored]]:
        """Each with the real path of its document, if it has one."""
        # Bad bytes are judged by the row, since the last one may have been cut within a letter.
        with self._path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            try:
                for number, row in enumerate(self._format.parse(file), 1):
                    row.text.encode()
                    if not row.path:
                        yield "", Stored(row.text)
                    elif row.schema_id == self._schema_id:
                        yield real_path_of(row.path, self.folder), row
                    elif self._schema_id.startswith(row.schema_id):
                        raise ValueError(f"row {number} has a path but no whole schema_id; clear its path")
                    else:
                        raise ValueError(f"row {number} was made with another schema")
            except ValueError as error:
                reason = "it is no longer in UTF-8" if isinstance(error, UnicodeError) else error
                raise RunError(f"Will not add to {self._path}, because {reason}.") from error

    def _has_changed(self) -> bool:
        return not self._path.exists() or _state(self._path.stat()) != self._as_left


def _state(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


Table = PrintedTable | TableFile


@contextmanager
def open_table(output: Path | None, schema: Schema, pile: Pile) -> Iterator[Table]:
    if output is None:
        yield PrintedTable(schema)
        return
    if output.suffix.lower() not in FORMATS:
        raise RunError(f"The name of the output must end in .csv or .jsonl, and {output} does not.")
    path = Path(os.path.realpath(output))
    with _writing(path), _locked(path) as descriptor:
        table = TableFile(path, descriptor, schema, FORMATS[output.suffix.lower()](schema))
        table.check_place(pile.documents)
        try:
            yield table
        finally:
            table.tidy(pile.folders)


@contextmanager
def _locked(path: Path) -> Iterator[int]:
    """A file that was made for nothing is not left behind."""
    is_new = not path.exists()
    if not (is_new or path.is_file()):
        raise RunError(f"The output {path} is not an ordinary file.")
    with path.open("a+b", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):  # a run has just replaced it
                raise BlockingIOError
        except BlockingIOError as error:
            raise RunError(f"Another run is writing {path}.") from error
        try:
            yield file.fileno()
        finally:
            if is_new and path.exists() and not path.stat().st_size:
                path.unlink()


@contextmanager
def _writing(target: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {target}: {error.strerror}.") from error


def _write(descriptor: int, text: str) -> None:
    data = text.encode(errors="backslashreplace")  # a model may spell half of a surrogate pair
    while data:
        data = data[os.write(descriptor, data) :]
