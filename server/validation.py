"""Pydantic's complaints about a body, as one error that names a field."""

from typing import Any

from fastapi.exceptions import RequestValidationError

from sightserve.engines.errors import RequestError
from sightserve.server.wire import NO_FILES

Problem = dict[str, Any]
MOST_RIVALS = 8


def explain(error: RequestValidationError, content_type: str) -> RequestError:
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
    path, steps = "", problem["loc"][1:]
    missing_step = len(steps) if problem["type"] == "missing" else None
    tag = None  # may come next, and is also a field's name in a part of the type `text`
    for number, step in enumerate(steps, 1):
        if step == tag:
            tag = None
        elif isinstance(step, int) and isinstance(body, list):
            path, body = f"{path}[{step}]", body[step]
            tag = body.get("type") if path.endswith(f".content[{step}]") and isinstance(body, dict) else None
        elif isinstance(body, dict) and (step in body or number == missing_step):
            path, body = f"{path}.{step}", body.get(step)
        elif isinstance(body, dict) and str(step).startswith("tagged-union"):
            tag = body.get("type")
    return path.removeprefix(".")
