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
        status = 404 if error.code == "model_not_found" else 400
        message, param, code = str(error), error.param, error.code
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = (
            500,
            str(error) if isinstance(error, EngineError) else "The server failed on this request.",
        )
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return Described(status, {"error": {"message": message, "type": kind, "param": param, "code": code}})


@contextmanager
def blaming(names: dict[str, str]) -> Iterator[None]:
    """Gives errors the names by which this caller knows the fields."""
    try:
        yield
    except RequestError as error:
        error.param = names.get(error.param or "", error.param)
        raise


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        if isinstance(error, RequestValidationError):
            error = explain(error, request.headers.get("content-type", ""))
        status, body = describe(error)
        return Response(json.dumps(body), status, getattr(error, "headers", None), "application/json")

    for kind in (RequestError, EngineError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)
