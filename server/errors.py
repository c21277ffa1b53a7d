"""Every failure, in OpenAI's envelope."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from typing_extensions import TypedDict

from sightserve.engines.errors import EngineError, RequestError
from sightserve.server.validation import explain

STATUS_BY_CODE = {
    "invalid_api_key": 401,
    "model_not_found": 404,
    "file_not_found": 404,
    "batch_not_found": 404,
    "storage_quota_exceeded": 413,
}


class StorageError(Exception):
    """The data folder cannot be read or written just now."""

    def __init__(self, message: str, code: str = "storage_failed") -> None:
        super().__init__(message)
        self.code = code


class ErrorDetails(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(TypedDict):
    error: ErrorDetails


class Described(NamedTuple):
    status: int
    body: ErrorBody


def describe(error: Exception) -> Described:
    param = code = None
    if isinstance(error, RequestError):
        status = STATUS_BY_CODE.get(error.code or "", 400)
        message, param, code = str(error), error.param, error.code
    elif isinstance(error, StorageError):
        status, message, code = 507, str(error), error.code
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = (
            500,
            str(error) if isinstance(error, EngineError) else "The server failed on this request.",
        )
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return Described(status, {"error": {"message": message, "type": kind, "param": param, "code": code}})


def response_to(error: Exception) -> Response:
    status, body = describe(error)
    # The SDKs would send a whole upload to the same full disk twice more.
    headers = {"x-should-retry": "false"} if status == 507 else getattr(error, "headers", None)
    return Response(json.dumps(body), status, headers, "application/json")


@contextmanager
def blaming(names: dict[str, str]) -> Iterator[None]:
    """Gives errors the names by which this caller knows the fields. "" stands for an error with none."""
    try:
        yield
    except RequestError as error:
        error.param = names.get(error.param or "", error.param)
        raise


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        if isinstance(error, RequestValidationError):
            error = explain(error, request.headers.get("content-type", ""))
        return response_to(error)

    for kind in (RequestError, EngineError, StorageError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)
