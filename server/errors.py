"""Every failure, in OpenAI's envelope."""

import json
from typing import Any, NamedTuple

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from typing_extensions import TypedDict

from sightserve.engines.errors import EngineError, RequestError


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


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        if isinstance(error, RequestValidationError):
            error = _explain(error, request.headers.get("content-type", ""))
        status, body = describe(error)
        return Response(json.dumps(body), status, getattr(error, "headers", None), "application/json")

    for kind in (RequestError, EngineError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)


def _explain(error: RequestValidationError, content_type: str) -> RequestError:
    problem = error.errors()[0]
    if "json" not in content_type.lower():
        return RequestError(
            f"The body must be sent as JSON, not as '{content_type}'. "
            "With curl, add -H 'Content-Type: application/json'."
        )
    if problem["type"] == "json_invalid":
        return RequestError(
            f"The body is not valid JSON: {problem['ctx']['error']} at character {problem['loc'][1]}."
        )
    param = _place(problem["loc"][1:], error.body)
    reason = "This field is not supported here" if problem["type"] == "extra_forbidden" else problem["msg"]
    return RequestError(f"{param or 'The body'}: {reason.removeprefix('Value error, ')}.", param or None)


def _place(location: tuple[str | int, ...], body: Any) -> str:
    """A path such as `messages[0].content[1].text`, without the union tags that pydantic mixes in."""
    path, after_index = "", False
    for step in location:
        if isinstance(body, str):
            break  # the rest lies in the longer form that the string stands for
        if isinstance(step, int):
            path += f"[{step}]"
            body = body[step] if isinstance(body, list) else None
        elif not (after_index and isinstance(body, dict) and body.get("type") == step) and "[" not in step:
            path += f".{step}"
            body = body.get(step) if isinstance(body, dict) else None
        after_index = isinstance(step, int)
    return path.removeprefix(".")
