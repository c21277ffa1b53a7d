"""Stored files. The bytes are on the disk before the row that announces them."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, cast

from typing_extensions import TypedDict

from sightserve.engines.errors import RequestError
from sightserve.server.storage.database import IS_OWNED, Database, new_id, reporting_disk_faults
from sightserve.server.storage.listing import Listing, listing_of

MAX_FILES = 1_000_000
_COLUMNS = "id, bytes, filename, purpose, created_at, expires_at"
_IS_LIVE = "(expires_at IS NULL OR expires_at > :now)"
_IS_UNUSED = "id NOT IN (SELECT input_file_id FROM unfinished_batches)"


class FileObject(TypedDict):
    id: str
    object: Literal["file"]
    bytes: int
    filename: str
    purpose: str
    status: Literal["processed"]
    created_at: int
    expires_at: int | None


class Label(NamedTuple):
    owner: str
    filename: str
    purpose: str
    seconds: int | None  # until it expires


class Draft(NamedTuple):
    id: str
    file: BinaryIO

    def make_durable(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        folder = os.open(Path(self.file.name).parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class Files:
    def __init__(self, database: Database, quota_bytes: int) -> None:
        self._database, self._quota = database, quota_bytes

    @contextmanager
    def drafting(self) -> Iterator[Draft]:
        """A new file, to be enrolled. It is removed if anything goes wrong."""
        with reporting_disk_faults():
            path = self.path(new_id("file-"))
            try:
                with path.open("xb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX)  # tells it from the remains of a crash
                    yield Draft(path.name, file)
            except Exception:
                path.unlink(missing_ok=True)
                raise

    def enrol(self, db: sqlite3.Connection, draft: Draft, label: Label) -> FileObject:
        (owner, filename, purpose, seconds), now = label, int(time.time())
        values = draft.id, draft.file.tell(), filename, purpose, now, seconds and now + seconds, owner
        db.execute(f"INSERT INTO files ({_COLUMNS}, owner) VALUES (?, ?, ?, ?, ?, ?, ?)", values)
        return _object(db.execute(f"SELECT {_COLUMNS} FROM files WHERE id = ?", [draft.id]).fetchone())

    def add_upload(self, draft: Draft, label: Label) -> FileObject:
        draft.make_durable()
        with self._database.writing() as db:
            self.check_room(draft.file.tell(), self.room(db))
            if db.execute("SELECT count(*) FROM files").fetchone()[0] >= MAX_FILES:
                message = f"The store holds {MAX_FILES:,} files at most. Delete some."
                raise RequestError(message, code="storage_quota_exceeded")
            return self.enrol(db, draft, label)

    def room(self, db: sqlite3.Connection | None = None) -> int:
        query = f"SELECT total(bytes) FROM files WHERE {_IS_LIVE} OR NOT {_IS_UNUSED}"
        with nullcontext(db) if db else self._database.reading() as db:
            return self._quota - int(db.execute(query, {"now": time.time()}).fetchone()[0])

    def check_room(self, wanted: int, room: int) -> None:
        if wanted > room:
            raise RequestError(
                f"Only {max(room, 0):,} bytes are left of the storage quota of {self._quota >> 20:,} MB. "
                "Delete files, or raise --storage-mb.",
                code="storage_quota_exceeded",
            )

    def get(self, file_id: str, owner: str) -> FileObject:
        with self._database.reading() as db:
            return self.find(db, file_id, owner)

    def find(self, db: sqlite3.Connection, file_id: str, owner: str) -> FileObject:
        query = f"SELECT {_COLUMNS} FROM files WHERE id = :id AND {_IS_LIVE} AND {IS_OWNED}"
        values = {"id": file_id, "now": time.time(), **self._database.owning(owner)}
        if not (row := db.execute(query, values).fetchone()):
            raise _missing(file_id)
        return _object(row)

    def open(self, stored: FileObject) -> BinaryIO:
        with reporting_disk_faults():
            try:
                return self.path(stored["id"]).open("rb")
            except FileNotFoundError as error:  # deleted just now
                raise _missing(stored["id"]) from error

    def read(self, stored: FileObject) -> bytes:
        with self.open(stored) as file, reporting_disk_faults():
            return file.read()

    def path(self, file_id: str) -> Path:
        """Only for an id that the server made or looked up."""
        return self._database.folder("files") / file_id

    def listing(
        self, owner: str, purpose: str | None, after: str | None, limit: int, order: Literal["asc", "desc"]
    ) -> Listing[FileObject]:
        beyond = ">" if order == "asc" else "<"
        query = f"""
            SELECT {_COLUMNS} FROM files WHERE {_IS_LIVE} AND {IS_OWNED}
            AND (:purpose IS NULL OR purpose = :purpose)
            AND (:after IS NULL OR id {beyond} :after) ORDER BY id {order} LIMIT :limit + 1"""
        values = {"now": time.time(), "purpose": purpose, "after": after, "limit": limit}
        values |= self._database.owning(owner)
        with self._database.reading() as db:
            return listing_of([_object(row) for row in db.execute(query, values).fetchall()], limit)

    def delete(self, file_id: str, owner: str) -> None:
        """A batch's input disappears at once too, but its bytes stay until the batch has ended."""
        with self._database.drawing_on_reserve(), self._database.writing() as db:
            self.find(db, file_id, owner)
            db.execute("UPDATE files SET expires_at = 0 WHERE id = ?", [file_id])
        self.discard_expired()

    def discard_expired(self) -> None:
        query = f"SELECT id FROM files WHERE expires_at <= ? AND {_IS_UNUSED}"
        with self._database.reading() as db:
            if not (rows := db.execute(query, [time.time()]).fetchall()):
                return
            for row in rows:  # first, since a full disk may need their room for the rest
                self.path(row["id"]).unlink(missing_ok=True)
        with self._database.drawing_on_reserve(), self._database.writing() as db:
            db.executemany("DELETE FROM files WHERE id = ?", rows)

    def discard_strays(self) -> None:
        """Drafts whose server died. One that is new and empty may be about to be locked."""
        with self._database.reading() as db:
            enrolled = {row["id"] for row in db.execute("SELECT id FROM files")}
            for path in self._database.folder("files").glob("file-*"):
                if path.name not in enrolled:
                    with suppress(BlockingIOError, FileNotFoundError), path.open("rb") as file:
                        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                        is_enrolled_now = db.execute(
                            "SELECT 1 FROM files WHERE id = ?", [path.name]
                        ).fetchall()
                        if (file.read(1) or path.stat().st_mtime < time.time() - 60) and not is_enrolled_now:
                            path.unlink()


def _object(row: sqlite3.Row) -> FileObject:
    return cast(FileObject, {**row, "object": "file", "status": "processed"})


def _missing(file_id: str) -> RequestError:
    return RequestError(f"The file '{file_id[:100]}' does not exist, or has expired.", code="file_not_found")
