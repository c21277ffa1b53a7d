"""Every failure, in OpenAI's envelope."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from typing_extensions import TypedDict

from sightserve.engines.errors import EngineError, RequestError
from sightserve.server.wire import NO_FILES

Problem = dict[str, Any]  # as pydantic reports it
MOST_RIVALS = 8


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
            error = _explain(error, request.headers.get("content-type", ""))
        status, body = describe(error)
        return Response(json.dumps(body), status, getattr(error, "headers", None), "application/json")

    for kind in (RequestError, EngineError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)


def _explain(error: RequestValidationError, content_type: str) -> RequestError:
    if "json" not in content_type.lower() and not isinstance(error.body, dict):
        return RequestError(
            f"The body must be sent as JSON, not as '{content_type}'. "
            "With curl, add -H 'Content-Type: application/json'."
        )
    first, *others = error.errors()
    if first["type"] == "json_invalid":
        return RequestError(
            f"The body is not valid JSON: {first['ctx']['error']} at character {first['loc'][1]}."
        )
    problem = min([first, *others[:MOST_RIVALS]], key=lambda problem: _rank(problem, first, error.body))
    param = _place(problem, error.body)
    reason = "This field is not supported here" if problem["type"] == "extra_forbidden" else problem["msg"]
    if problem["type"] == "union_tag_invalid" and problem["ctx"]["tag"] in ("file", "input_file"):
        reason = NO_FILES
    return RequestError(f"{param or 'The body'}: {reason.removeprefix('Value error, ')}.", param or None)


def _rank(problem: Problem, first: Problem, body: Any) -> int:
    """A wrong `type` explains the other faults of its object. So does a fault within a union's member."""
    place, first_place = _place(problem, body), _place(first, body)
    if place == f"{first_place.rpartition('.')[0]}.type":
        return 0
    return 1 if place.startswith(f"{first_place}.") else 2


def _place(problem: Problem, body: Any) -> str:
    """A path such as `messages[0].content[1].text`, without the names of union members that pydantic adds."""
    path, steps, is_tagged = "", problem["loc"][1:], False
    missing_step = len(steps) if problem["type"] == "missing" else None
    for number, step in enumerate(steps, 1):
        is_tag, is_tagged = (
            is_tagged and body.get("type") == step,
            False,
        )  # a part of type `text` has such a field too
        if isinstance(step, int) and isinstance(body, list):
            path, body = f"{path}[{step}]", body[step]
            is_tagged = path.endswith(f".content[{step}]") and isinstance(body, dict)
        elif isinstance(body, dict) and not is_tag and (step in body or number == missing_step):
            path, body = f"{path}.{step}", body.get(step)
        else:
            is_tagged = isinstance(body, dict) and str(step).startswith("tagged-union")
    return path.removeprefix(".")
