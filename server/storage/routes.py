"""`/v1/files`."""

from collections.abc import Iterator
from typing import Annotated, BinaryIO, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request
from starlette.responses import StreamingResponse
from typing_extensions import TypedDict

from sightserve.server.exchange import Owner
from sightserve.server.storage.files import FileObject, Files
from sightserve.server.storage.listing import Listing
from sightserve.server.storage.uploads import UploadFields, receive_upload

MAX_LISTED = 10_000
CHUNK_BYTES = 1 << 20


class Deletion(TypedDict):
    id: str
    object: Literal["file"]
    deleted: bool


def router(files: Files) -> APIRouter:
    routes = APIRouter(prefix="/v1/files")
    form = UploadFields.model_json_schema()
    form["properties"]["file"] = {"type": "string", "format": "binary"}

    @routes.post("", openapi_extra={"requestBody": {"content": {"multipart/form-data": {"schema": form}}}})
    async def create_file(http: Request, owner: Owner) -> FileObject:
        return await receive_upload(http, files, owner)

    @routes.get("")
    def list_files(
        owner: Owner,
        purpose: str | None = None,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = MAX_LISTED,
        order: Literal["asc", "desc"] = "desc",
    ) -> Listing[FileObject]:
        return files.listing(owner, purpose or None, after or None, limit, order)

    @routes.get("/{file_id}")
    def get_file(file_id: str, owner: Owner) -> FileObject:
        return files.get(file_id, owner)

    @routes.get("/{file_id}/content", response_class=StreamingResponse)
    def get_file_content(file_id: str, owner: Owner) -> StreamingResponse:
        stored = files.get(file_id, owner)
        headers = {  # never a page of ours, whatever was uploaded
            "content-disposition": f"attachment; filename*=UTF-8''{quote(stored['filename'], safe='')}",
            "content-length": str(stored["bytes"]),
            "x-content-type-options": "nosniff",
        }
        return StreamingResponse(
            _chunks(files.open(stored)), headers=headers, media_type="application/octet-stream"
        )

    @routes.delete("/{file_id}")
    def delete_file(file_id: str, owner: Owner) -> Deletion:
        files.delete(file_id, owner)
        return {"id": file_id, "object": "file", "deleted": True}

    return routes


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
