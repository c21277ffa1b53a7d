"""Errors whose messages are written for users."""

from collections.abc import Iterator
from contextlib import contextmanager


class StartupError(Exception):
    """The model cannot be served or exported as asked."""


class RequestError(Exception):
    """One request cannot be answered, through a fault in the request itself."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class EngineError(Exception):
    """One request cannot be answered, through a fault of ours."""


@contextmanager
def reading_constraint(param: str | None) -> Iterator[None]:
    """What goes wrong while a constraint is taken apart is the fault of that field."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The constraint is not valid: {error}", param) from error
