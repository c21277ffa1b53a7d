"""Errors whose messages are written for users."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from sightserve.engines.schemas.limits import ConstraintError

log = logging.getLogger(__name__)


class StartupError(Exception):
    """The model cannot be served or exported as asked."""


class RequestError(Exception):
    """One request cannot be answered, through a fault in the request itself."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class TemplateRefusal(RequestError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The model's chat template cannot take these messages: {reason}.", "messages")


class EngineError(Exception):
    """One request cannot be answered, through a fault of ours."""

    @classmethod
    def logged(cls, cause: BaseException) -> Self:
        """For an error that was not written for users, and so must not reach them."""
        log.error("A request failed", exc_info=cause)
        return cls("The server failed on this request. Its log has the details.")


class EngineDown(EngineError):
    def __init__(self, message: str, retry_seconds: float, was_alone: bool = False) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds
        self.was_alone = was_alone  # the engine held no other request, so this one may be the cause

    def __reduce__(self) -> tuple[type[Self], tuple[str, float, bool]]:
        return type(self), (str(self), self.retry_seconds, self.was_alone)

    @classmethod
    def for_good(cls) -> Self:
        return cls("The server is shutting down.", retry_seconds=1)


def for_users(error: BaseException) -> RequestError | EngineError:
    return error if isinstance(error, RequestError | EngineError) else EngineError.logged(error)


def cancelled() -> RequestError:
    return RequestError("The request was cancelled.", code="cancelled")


def too_long(context_length: int, reason: str, param: str) -> RequestError:
    """Clients look for both the code and the opening words."""
    message = f"This model's maximum context length is {context_length} tokens. {reason}"
    return RequestError(message, param, "context_length_exceeded")


@contextmanager
def reading_constraint(param: str | None) -> Iterator[None]:
    """What goes wrong while a constraint is taken apart is the fault of that field."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        reason = (
            "it is nested too deeply." if isinstance(error, RecursionError) else "a value in it is malformed."
        )
        message = f"The constraint is not valid: {error if isinstance(error, ConstraintError) else reason}"
        raise RequestError(message, param) from error
