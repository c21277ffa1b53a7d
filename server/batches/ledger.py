"""The books of one batch: a row for each line, which takes one result and no other.

Every step is a transaction that starts from what is on the disk, so it may be cut off and tried again.
"""

import itertools
import json
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack

from sightserve.engines.errors import RequestError
from sightserve.server.batches.lines import Line, Result, failed, scan
from sightserve.server.batches.store import Batches, advance, find
from sightserve.server.batches.wire import Ending, LineError, notice
from sightserve.server.errors import StorageError
from sightserve.server.storage.files import Draft, Label

MAX_LINES = 1_000_000
MAX_ERRORS_SHOWN = 100
ROWS_AT_ONCE = 500  # so that memory stays flat, and others never wait long for the database
# By the status of a batch that has nothing more to do.
_ENDINGS: dict[str, Ending] = {
    "validating": "failed",
    "in_progress": "expired",
    "finalizing": "completed",
    "cancelling": "cancelled",
}
_UNANSWERED = {
    "cancelled": "The batch was cancelled before this line was answered.",
    "expired": "The batch's completion window closed before this line was answered.",
    "failed": f"The file has more than {MAX_LINES:,} requests.",
}


class Ledger:
    def __init__(self, batches: Batches, batch_id: str) -> None:
        self._database, self._files, self._id = batches.database, batches.files, batch_id
        with self._database.reading() as db:
            self.batch = find(db, batch_id)
            self.input = self._files.path(self.batch["input_file_id"])

    def enter_more_lines(self) -> bool:
        """Returns whether there may be more still."""
        with self._database.reading() as db:
            batch = find(db, self._id)
            if batch["status"] not in _ENDINGS or batch["in_progress_at"] or batch["total"] > MAX_LINES:
                return False
            query = "SELECT number, start, length FROM lines WHERE batch_id = ? ORDER BY number DESC LIMIT 1"
            last = Line(*db.execute(query, [self._id]).fetchone() or (0, 0, 0))
        scanned = list(itertools.islice(scan(self.input, last), ROWS_AT_ONCE)) if self.input.exists() else []
        with self._database.writing() as db:
            self._record(db, [result for entry in scanned if (result := self._enter(db, *entry))])
            db.execute("UPDATE batches SET total = total + ? WHERE id = ?", [len(scanned), self._id])
            if not scanned and batch["total"] > batch["failed"]:
                advance(db, self._id, "in_progress", "validating")
        return bool(scanned)

    def unanswered(self, after: int) -> list[Line]:
        """The next few, if the batch is in progress."""
        with self._database.reading() as db:
            return self._unanswered(db, after) if find(db, self._id)["status"] == "in_progress" else []

    def record(self, results: list[Result]) -> None:
        with self._database.writing() as db:
            self._record(db, results)

    def close(self) -> None:
        """Writes the files, in the order of the input. Each line is in exactly one of them."""
        with self._database.writing() as db:
            if not self._unanswered(db, 0):
                advance(db, self._id, "finalizing", "in_progress")
            status = find(db, self._id)["status"]
        if not (ending := _ENDINGS.get(status)):
            return
        with ExitStack() as stack:
            drafts: dict[str, Draft] = {}
            errors: list[LineError] = []
            for is_failure, text in self._results(ending):
                if (kind := "error" if is_failure else "output") not in drafts:
                    drafts[kind] = stack.enter_context(self._files.drafting())
                drafts[kind].file.write(text.encode() + b"\n")
                if is_failure and len(errors) < MAX_ERRORS_SHOWN:
                    errors.append(json.loads(text)["error"])
            for draft in drafts.values():
                draft.make_durable()
            with self._database.writing() as db:
                self._publish(
                    db,
                    drafts,
                    errors if drafts else [notice("empty_file", "The file has no lines, or has been lost.")],
                )
                advance(db, self._id, ending, status, "cancelling")

    def _publish(self, db: sqlite3.Connection, drafts: dict[str, Draft], errors: list[LineError]) -> None:
        if (batch := find(db, self._id))["status"] not in _ENDINGS:
            raise StorageError("Another server has ended the batch.")
        for kind, draft in drafts.items():
            label = Label(batch["owner"], f"{self._id}_{kind}.jsonl", "batch_output", batch["output_seconds"])
            self._files.enrol(db, draft, label)
            db.execute(f"UPDATE batches SET {kind}_file_id = ? WHERE id = ?", [draft.id, self._id])
        query = "UPDATE batches SET errors = ?, failed = total - completed WHERE id = ?"
        db.execute(query, [json.dumps(errors), self._id])

    def _enter(self, db: sqlite3.Connection, line: Line, fault: RequestError | None) -> Result | None:
        query = "SELECT number FROM lines WHERE batch_id = ? AND custom_id = ?"
        if twin := db.execute(query, [self._id, line.custom_id]).fetchone():
            fault = RequestError(
                f"Line {twin[0]} has the same custom_id.", "custom_id", "duplicate_custom_id"
            )
        entry = line._replace(custom_id=None) if twin else line
        insert = "INSERT INTO lines (batch_id, number, start, length, custom_id) VALUES (?, ?, ?, ?, ?)"
        db.execute(insert, [self._id, *entry])
        return failed(line, fault) if fault else None

    def _unanswered(self, db: sqlite3.Connection, after: int) -> list[Line]:
        query = """
            SELECT number, start, length, custom_id FROM lines
            WHERE batch_id = ? AND number > ? AND is_failure IS NULL ORDER BY number LIMIT ?"""
        return [Line(*row) for row in db.execute(query, [self._id, after, ROWS_AT_ONCE])]

    def _record(self, db: sqlite3.Connection, results: list[Result]) -> None:
        keep = """
            UPDATE lines SET is_failure = ?, result = ?
            WHERE batch_id = ? AND number = ? AND is_failure IS NULL"""
        count = """
            UPDATE batches SET completed = completed + 1, input_tokens = input_tokens + ?,
            cached_tokens = cached_tokens + ?, output_tokens = output_tokens + ? WHERE id = ?"""
        for number, text, usage in results:
            if not db.execute(keep, [usage is None, text, self._id, number]).rowcount:
                continue
            if usage:
                db.execute(
                    count, [usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens, self._id]
                )
            else:
                db.execute("UPDATE batches SET failed = failed + 1 WHERE id = ?", [self._id])

    def _results(self, ending: Ending) -> Iterator[tuple[bool, str]]:
        query = """
            SELECT number, start, length, custom_id, is_failure, result FROM lines
            WHERE batch_id = ? AND number > ? ORDER BY number LIMIT ?"""
        number, last = 0, None
        while number != last:
            last = number
            with self._database.reading() as db:
                for *line, is_failure, text in db.execute(query, [self._id, last, ROWS_AT_ONCE]):
                    number = line[0]
                    if text is None:
                        error = RequestError(_UNANSWERED[ending], code=f"batch_{ending}")
                        is_failure, text = True, failed(Line(*line), error).text
                    yield is_failure, text
