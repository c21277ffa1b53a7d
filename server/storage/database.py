"""The stored format, and transactions on it. Several servers may share one folder."""

import errno
import secrets
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from sightserve.server.errors import StorageError
from sightserve.server.keys import NOBODY

LOCK_SECONDS = 30
RESERVE_BYTES = 256 << 10
IS_OWNED = "owner IN (:owner, :inherited)"  # takes the values of `Database.owning`
_TABLES = """
CREATE TABLE files (
    id TEXT PRIMARY KEY, bytes INTEGER NOT NULL, filename TEXT NOT NULL, purpose TEXT NOT NULL,
    created_at INTEGER NOT NULL, expires_at INTEGER
);
CREATE INDEX expiring_files ON files (expires_at) WHERE expires_at IS NOT NULL;
CREATE TABLE batches (
    id TEXT PRIMARY KEY, model TEXT NOT NULL, model_identity TEXT NOT NULL,
    endpoint TEXT NOT NULL, input_file_id TEXT NOT NULL,
    completion_window TEXT NOT NULL, metadata TEXT NOT NULL, output_seconds INTEGER,
    status TEXT NOT NULL, output_file_id TEXT, error_file_id TEXT, errors TEXT NOT NULL DEFAULT '[]',
    created_at INTEGER NOT NULL, expires_at INTEGER NOT NULL, in_progress_at INTEGER, finalizing_at INTEGER,
    cancelling_at INTEGER, completed_at INTEGER, failed_at INTEGER, expired_at INTEGER, cancelled_at INTEGER,
    total INTEGER NOT NULL DEFAULT 0, completed INTEGER NOT NULL DEFAULT 0, failed INTEGER NOT NULL DEFAULT 0,
    input_tokens INTEGER NOT NULL DEFAULT 0, cached_tokens INTEGER NOT NULL DEFAULT 0,
    output_tokens INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX batches_by_status ON batches (status);
CREATE VIEW unfinished_batches AS
    SELECT * FROM batches WHERE status IN ('validating', 'in_progress', 'finalizing', 'cancelling');
CREATE TABLE lines (
    batch_id TEXT NOT NULL, number INTEGER NOT NULL, start INTEGER NOT NULL, length INTEGER NOT NULL,
    custom_id TEXT, is_failure INTEGER, result TEXT,
    PRIMARY KEY (batch_id, number), UNIQUE (batch_id, custom_id)
);
"""
_OWNERS = """
ALTER TABLE files ADD COLUMN owner TEXT NOT NULL DEFAULT '';
ALTER TABLE batches ADD COLUMN owner TEXT NOT NULL DEFAULT '';
"""
# Each leads from the format of its index to the next. Change the tables only by adding one.
_MIGRATIONS = [_TABLES, _OWNERS]
FORMAT_VERSION = len(_MIGRATIONS)


class Database:
    """Nothing is written until it is first used, so a server that stores nothing needs no writable disk."""

    def __init__(self, data_dir: Path, heir: str = NOBODY) -> None:
        """The heir also owns what was stored without a key."""
        self._heir = heir
        self._folder = data_dir.expanduser() / "store"
        self.path = self._folder / "store.sqlite3"

    def owning(self, owner: str) -> dict[str, str]:
        return {"owner": owner, "inherited": NOBODY if owner == self._heir else owner}

    def folder(self, name: str) -> Path:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # other users have no business here
        (self._folder / name).mkdir(exist_ok=True)
        return self._folder / name

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """The rollback journal is kept, since unlike the write-ahead log it can be read on a full disk."""
        with reporting_disk_faults():
            self.folder("files")
            with closing(sqlite3.connect(self.path, LOCK_SECONDS, isolation_level=None)) as connection:
                connection.row_factory = sqlite3.Row
                if _version(connection) < FORMAT_VERSION:
                    with self.drawing_on_reserve():
                        _migrate(connection)
                yield connection

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """All of it is on the disk afterwards, or none."""
        with self.reading() as connection, connection:
            connection.execute("PRAGMA synchronous = EXTRA")
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def drawing_on_reserve(self) -> Iterator[None]:
        """Room for a journal, so that users can still delete and cancel on a full disk."""
        with reporting_disk_faults():
            (self._folder / "reserve").unlink(missing_ok=True)
            try:
                yield
            finally:
                self._fill_reserve()

    def _fill_reserve(self) -> None:
        with suppress(OSError):  # as far as it goes
            (self._folder / "reserve").write_bytes(bytes(RESERVE_BYTES))


def _version(db: sqlite3.Connection) -> int:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise StorageError("The data folder was written by a later release. Upgrade this server.")
    return version


def _migrate(db: sqlite3.Connection) -> None:
    if not _version(db):
        db.execute("PRAGMA auto_vacuum = FULL")
    with db:
        db.execute("BEGIN IMMEDIATE")
        for script in _MIGRATIONS[_version(db) :]:  # another server may have been first
            for statement in script.split(";"):
                db.execute(statement)
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


@contextmanager
def reporting_disk_faults() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        if isinstance(error, OSError):
            is_full, cause = error.errno in (errno.ENOSPC, errno.EDQUOT), error.strerror
        else:
            is_full, cause = getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL, str(error)
        if is_full:
            raise StorageError(
                "The server's disk is full. Delete files, or make room.", "disk_full"
            ) from error
        raise StorageError(f"The server cannot use its data folder: {cause}.") from error


def new_id(prefix: str) -> str:
    """Ids sort by age, so a listing can go on from one that has since been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(12)}"
