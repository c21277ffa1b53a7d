"""Pydantic's complaints about a body, as one error that names a field."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from sightserve.engines.errors import RequestError

Problem = Mapping[str, Any]
Model = TypeVar("Model", bound=BaseModel)
MOST_RIVALS = 8
LONGEST = 500  # both a place and a reason may quote the body


def parse(model: type[Model], body: Any) -> Model:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        raise _clearest(error.errors(include_url=False, include_context=False), body) from error


def _clearest(problems: Sequence[Problem], body: Any) -> RequestError:
    problem = min(problems[: 1 + MOST_RIVALS], key=lambda problem: _rank(problem, problems[0], body))
    param = _place(problem, body)[:LONGEST]
    reason = "This field is not supported here" if problem["type"] == "extra_forbidden" else problem["msg"]
    return RequestError(
        f"{param or 'The body'}: {reason.removeprefix('Value error, ')[:LONGEST]}.", param or None
    )


def _rank(problem: Problem, first: Problem, body: Any) -> int:
    """A wrong `type` explains the other faults of its object. So does a fault within a union's member."""
    place, first_place = _place(problem, body), _place(first, body)
    if place == f"{first_place.rpartition('.')[0]}.type":
        return 0
    return 1 if place.startswith(f"{first_place}.") else 2


def _place(problem: Problem, body: Any) -> str:
    """A path such as `messages[0].content[1].text`, without the names of union members that pydantic adds."""
    path, steps = "", problem["loc"]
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
