"""Hands what one key has stored to another."""

from pathlib import Path

from sightserve.engines.errors import StartupError
from sightserve.server.errors import StorageError
from sightserve.server.keys import owner_of
from sightserve.server.storage.database import Database


def rekey(data_dir: Path, old_key: str, new_key: str) -> str:
    """Returns a sentence on what moved."""
    owners = owner_of(new_key), owner_of(old_key)
    if not (database := Database(data_dir)).path.exists():  # opening it would make one
        raise StartupError(f"There is no store in {data_dir}. Check --data-dir.")
    try:
        with database.writing() as db:
            files = db.execute("UPDATE files SET owner = ? WHERE owner = ?", owners).rowcount
            batches = db.execute("UPDATE batches SET owner = ? WHERE owner = ?", owners).rowcount
    except StorageError as error:
        raise StartupError(str(error)) from error
    if not (files or batches):
        raise StartupError(
            f"Nothing is stored under the old key in {data_dir}. "
            "What was stored without a key belongs to whichever key the server is given first."
        )
    return f"Files handed over: {files}. Batches: {batches}."
