"""How long and deep a constraint may be, and how much work its schemas may take."""

import json
from typing import Any, NoReturn

MAX_SOURCE_LENGTH = 500_000
MAX_DEPTH = 100  # llguidance reads 128 levels, some of which our rewrites take
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep. Use '$ref' for deep parts and for recursion."
# In characters copied. References let a short schema stand for a vast one.
MAX_WORK = 8 * MAX_SOURCE_LENGTH
WORK_OF_A_PART, WORK_OF_A_VISIT = 50, 10


class ConstraintError(ValueError):
    """Its message is written for users, and follows a colon."""


class Work:
    """A budget that all the schemas of a request share."""

    def __init__(self) -> None:
        self.spent = 0

    def spend(self, work: int = WORK_OF_A_VISIT) -> None:
        self.spent += work
        if self.spent > MAX_WORK:
            raise ConstraintError("its parts and references make it too large.")


def checked_length(source: str) -> str:
    if len(source) > MAX_SOURCE_LENGTH:
        raise ConstraintError(f"it is longer than {MAX_SOURCE_LENGTH:,} characters.")
    return source


def checked_json(source: str) -> Any:
    try:
        value = json.loads(checked_length(source), parse_constant=_refuse_constant)
    except json.JSONDecodeError as error:
        raise ConstraintError(f"it is not JSON at line {error.lineno}, column {error.colno}.") from error
    except RecursionError as error:
        raise ConstraintError(TOO_DEEP) from error
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        children = (child for one in level for child in (one.values() if isinstance(one, dict) else one))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return value
    raise ConstraintError(TOO_DEEP)


def _refuse_constant(name: str) -> NoReturn:
    raise ConstraintError(f"{name} is not a JSON number.")
