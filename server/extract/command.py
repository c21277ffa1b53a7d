"""One run, from the settings to the exit status."""

import asyncio
import os
from collections import deque
from pathlib import Path
from typing import Any

from tqdm import tqdm

from sightserve.engines.errors import StartupError
from sightserve.server.extract.connection import connect
from sightserve.server.extract.pile import Document, Pile, name_of
from sightserve.server.extract.problems import DocumentError, RunError, tell
from sightserve.server.extract.reader import Reader
from sightserve.server.extract.rows import Row
from sightserve.server.extract.schema import Schema
from sightserve.server.extract.table import Table, open_table
from sightserve.server.settings import ExtractSettings, gather_extract_settings

ALL_GOOD, SOME_FAILED, COULD_NOT_RUN = 0, 1, 2
# Rows are written in order. Each sender may get this far ahead of a slow document.
ROWS_AHEAD = 4


def extract(paths: list[str], options: dict[str, Any]) -> int:
    try:
        return _run(paths, gather_extract_settings(options))
    except (RunError, StartupError) as error:
        tell(f"sightserve: {error}")
        return COULD_NOT_RUN


def _run(paths: list[str], settings: ExtractSettings) -> int:
    if settings.schema_file is None:
        raise RunError("Name a JSON schema with --schema.")
    schema = Schema(settings.schema_file)
    if not any(map(os.path.lexists, paths)):
        raise RunError(f"There is no file or folder {paths[0]}.")
    pile = Pile(paths, filter(None, [settings.schema_file, settings.output]))
    if pile.skipped:
        names = ", ".join(Path(path).name for path in sorted(pile.skipped)[:5])
        tell(
            f"Files skipped as neither pictures nor PDFs: {len(pile.skipped)}. "
            f"Name one to send it anyway: {names}"
        )
    if not pile.documents:
        raise RunError("There are no pictures or PDFs to read.")
    with open_table(settings.output, schema, pile) as table:
        waiting = {path: document for path, document in pile.documents.items() if path not in table.done}
        num_done = len(pile.documents) - len(waiting)
        # The bar is shown only on a terminal.
        with tqdm(total=len(pile.documents), initial=num_done, unit="doc", disable=None) as bar:
            num_failed = asyncio.run(_fill(table, waiting, schema, settings, bar)) if waiting else 0
    tell(f"{len(waiting) - num_failed} read, {num_failed} failed, {num_done} already done.")
    return SOME_FAILED if num_failed else ALL_GOOD


async def _fill(
    table: Table, documents: dict[str, Document], schema: Schema, settings: ExtractSettings, bar: "tqdm[Any]"
) -> int:
    """Returns the number of error rows."""
    senders, num_failed = asyncio.Semaphore(settings.concurrency), 0
    started: deque[tuple[str, asyncio.Task[Row]]] = deque()

    async def row_for(document: Document) -> Row:
        name = name_of(document.path, table.folder)
        async with senders:
            try:
                return Row(name, *await reader.read(Path(name).name, document.read()))
            except DocumentError as error:
                return Row(name, error=str(error))

    async def write_oldest() -> None:
        nonlocal num_failed
        real_path, task = started[0]
        row = await task
        started.popleft()
        try:
            table.add(real_path, row)
        except DocumentError as error:
            table.add(real_path, row := Row(row.path, error=str(error)))
        if row.error:
            num_failed += 1
            tell(f"{row.path}: {row.error}")
        bar.update()

    async with connect(settings.server_url(), next(iter(settings.api_key), "")) as http:
        reader = Reader(http, schema, settings)
        await reader.check()
        try:
            for real_path, document in documents.items():
                started.append((real_path, asyncio.create_task(row_for(document))))
                if len(started) == ROWS_AHEAD * settings.concurrency:
                    await write_oldest()
            while started:
                await write_oldest()
        finally:
            for _, task in started:
                task.cancel()
            await asyncio.gather(*(task for _, task in started), return_exceptions=True)
    return num_failed
