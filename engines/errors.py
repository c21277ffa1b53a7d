"""Errors whose messages are written for users."""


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
