"""Every failure, in OpenAI's envelope."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from typing_extensions import TypedDict

from sightserve.engines.errors import EngineDown, EngineError, RequestError
from sightserve.server.admission import Overloaded
from sightserve.server.exchange import exchange_of

STATUS_BY_CODE = {
    "invalid_api_key": 401,
    "cross_site_request": 403,
    "host_not_allowed": 403,
    "model_not_found": 404,
    "file_not_found": 404,
    "batch_not_found": 404,
    "request_timeout": 408,
    "request_too_large": 413,
    "storage_quota_exceeded": 413,
    "server_overloaded": 429,
    "cancelled": 499,  # only the log sees it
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
    elif isinstance(error, EngineDown):
        status, message, code = 503, str(error), "engine_unavailable"
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = (
            500,
            str(error) if isinstance(error, EngineError) else "The server failed on this request.",
        )
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return Described(status, {"error": {"message": message, "type": kind, "param": param, "code": code}})


class ErrorResponse(Response):
    def __init__(self, error: Exception) -> None:
        status, body = describe(error)
        super().__init__(json.dumps(body), status, getattr(error, "headers", None), "application/json")
        self._error = error
        if isinstance(error, Overloaded | EngineDown):
            self.headers["retry-after"] = str(max(math.ceil(error.retry_seconds), 1))
        if status == 507:  # the SDKs would send a whole upload to the same full disk twice more
            self.headers["x-should-retry"] = "false"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange_of(scope).error = self._error
        await super().__call__(scope, receive, send)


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
            first = error.errors()[0]  # in the query or the path, since bodies come ready-made
            error = RequestError(f"{first['loc'][-1]}: {first['msg']}.", str(first["loc"][-1]))
        return ErrorResponse(error)

    for kind in (RequestError, EngineError, StorageError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)
