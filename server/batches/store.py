"""Batches, and how far each has come."""

import json
import sqlite3
import time
from typing import NamedTuple, cast

from sightserve.engines.errors import RequestError
from sightserve.server.batches.wire import Batch, BatchRequest, Status, notice
from sightserve.server.storage.database import IS_OWNED, Database, new_id
from sightserve.server.storage.files import Files
from sightserve.server.storage.listing import Listing, listing_of

MAX_UNFINISHED = 10_000


class Due(NamedTuple):
    id: str
    must_stop: bool  # nothing more is to be answered, so any server may end it


class Batches:
    def __init__(self, database: Database, files: Files, model_identity: str) -> None:
        self.database, self.files, self._model_identity = database, files, model_identity

    def create(self, request: BatchRequest, model: str, owner: str) -> Batch:
        batch_id, now, expiry = new_id("batch_"), int(time.time()), request.output_expires_after
        values = request.model_dump(include={"endpoint", "input_file_id", "completion_window"}) | {
            "id": batch_id,
            "owner": owner,
            "model": model,
            "model_identity": self._model_identity,
            "metadata": json.dumps(request.metadata),
            "output_seconds": expiry and expiry.seconds,
            "status": "validating",
            "created_at": now,
            "expires_at": now + request.window_seconds,
        }
        with self.database.writing() as db:
            if self.files.find(db, request.input_file_id, owner)["purpose"] != "batch":
                raise RequestError(
                    "The input file must be uploaded with the purpose 'batch'.", "input_file_id"
                )
            self.files.check_room(1, self.files.room(db))  # its results will be kept whatever their size
            if db.execute("SELECT count(*) FROM unfinished_batches").fetchone()[0] >= MAX_UNFINISHED:
                message = f"{MAX_UNFINISHED:,} batches at most may be unfinished. Wait, or cancel some."
                raise RequestError(message, code="storage_quota_exceeded")
            db.execute(f"INSERT INTO batches ({', '.join(values)}) VALUES (:{', :'.join(values)})", values)
            return self._object(find(db, batch_id))

    def get(self, batch_id: str, owner: str) -> Batch:
        with self.database.reading() as db:
            return self._object(self._find_own(db, batch_id, owner))

    def listing(self, owner: str, after: str | None, limit: int) -> Listing[Batch]:
        query = f"""
            SELECT * FROM batches WHERE {IS_OWNED} AND (:after IS NULL OR id < :after)
            ORDER BY id DESC LIMIT :limit + 1"""
        values = {"after": after, "limit": limit, **self.database.owning(owner)}
        with self.database.reading() as db:
            return listing_of(list(map(self._object, db.execute(query, values))), limit)

    def cancel(self, batch_id: str, owner: str) -> Batch:
        with self.database.drawing_on_reserve(), self.database.writing() as db:
            self._find_own(db, batch_id, owner)
            advance(db, batch_id, "cancelling", "validating", "in_progress")
            batch = self._object(find(db, batch_id))
        if batch["status"] not in ("cancelling", "cancelled"):
            raise RequestError(f"It is too late to cancel this batch: its status is '{batch['status']}'.")
        return batch

    def due(self, limit: int) -> list[Due]:
        """Another model would give other answers, so its batches wait for it."""
        query = """
            SELECT id, status IN ('cancelling', 'finalizing') OR expires_at <= ? AS must_stop
            FROM unfinished_batches WHERE must_stop OR model_identity = ?
            ORDER BY must_stop DESC, id LIMIT ?"""
        with self.database.reading() as db:
            return [Due(*row) for row in db.execute(query, [time.time(), self._model_identity, limit])]

    def discard_spent_lines(self) -> bool:
        """A few, since the journal takes as much room as they do. Returns whether there may be more."""
        query = """
            DELETE FROM lines WHERE rowid IN (
                SELECT lines.rowid FROM batches CROSS JOIN lines ON batch_id = id
                WHERE id NOT IN (SELECT id FROM unfinished_batches) LIMIT 200)"""
        with self.database.drawing_on_reserve(), self.database.writing() as db:
            return db.execute(query).rowcount > 0

    def _find_own(self, db: sqlite3.Connection, batch_id: str, owner: str) -> sqlite3.Row:
        if (row := find(db, batch_id))["owner"] not in self.database.owning(owner).values():
            raise _missing(batch_id)
        return row

    def _object(self, row: sqlite3.Row) -> Batch:
        batch = {name: row[name] for name in Batch.__annotations__ if name in row.keys()}  # noqa: SIM118
        errors = json.loads(row["errors"])
        if row["status"] in ("validating", "in_progress") and row["model_identity"] != self._model_identity:
            errors = [notice("other_model", f"Only a server of {row['model_identity']} answers this batch.")]
        batch |= {
            "object": "batch",
            "metadata": json.loads(row["metadata"]),
            "errors": {"object": "list", "data": errors} if errors else None,
            "request_counts": {name: row[name] for name in ("total", "completed", "failed")},
            "usage": {
                "input_tokens": row["input_tokens"],
                "input_tokens_details": {"cached_tokens": row["cached_tokens"]},
                "output_tokens": row["output_tokens"],
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": row["input_tokens"] + row["output_tokens"],
            },
        }
        return cast(Batch, batch)


def find(db: sqlite3.Connection, batch_id: str) -> sqlite3.Row:
    row: sqlite3.Row | None = db.execute("SELECT * FROM batches WHERE id = ?", [batch_id]).fetchone()
    if not row:
        raise _missing(batch_id)
    return row


def _missing(batch_id: str) -> RequestError:
    return RequestError(f"The batch '{batch_id[:100]}' does not exist.", code="batch_not_found")


def advance(db: sqlite3.Connection, batch_id: str, status: Status, *only_from: Status) -> None:
    if find(db, batch_id)["status"] in only_from:
        query = f"UPDATE batches SET status = ?, {status}_at = ? WHERE id = ?"
        db.execute(query, [status, int(time.time()), batch_id])
