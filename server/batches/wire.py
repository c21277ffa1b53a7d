"""A batch as clients send and see it."""

from typing import Annotated, Literal

from pydantic import Field, field_validator
from typing_extensions import TypedDict

from sightserve.server.endpoints import BY_PATH
from sightserve.server.storage.uploads import MAX_SECONDS
from sightserve.server.wire import Exact, JsonObject, Wire

Ending = Literal["completed", "failed", "expired", "cancelled"]
Status = Literal["validating", "in_progress", "finalizing", "cancelling", Ending]
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


class Expiry(Exact):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=1, le=MAX_SECONDS)


class BatchRequest(Wire):
    input_file_id: str
    endpoint: str = Field(examples=list(BY_PATH))
    completion_window: str = Field("24h", pattern=r"^[1-9][0-9]{0,5}[smhd]$", examples=["24h", "7d"])
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = Field(
        {}, max_length=16
    )
    output_expires_after: Expiry | None = None

    @field_validator("endpoint")
    @classmethod
    def _is_served(cls, path: str) -> str:
        if path not in BY_PATH:
            raise ValueError(f"It must be one of {', '.join(BY_PATH)}")
        return path

    @property
    def window_seconds(self) -> int:
        return int(self.completion_window[:-1]) * _SECONDS[self.completion_window[-1]]


class Label(Wire):
    custom_id: str = Field(min_length=1, max_length=4096)


class LineRequest(Label, Exact):
    """An unknown key may be a field that belongs in the body."""

    method: Literal["POST", "post"] = "POST"
    url: str | None = None
    body: JsonObject


class LineError(TypedDict):
    code: str | None
    message: str
    param: str | None
    line: int | None


def notice(code: str, message: str) -> LineError:
    """Of the batch as a whole."""
    return {"code": code, "message": message, "param": None, "line": None}


class Errors(TypedDict):
    object: Literal["list"]
    data: list[LineError]


class Counts(TypedDict):
    total: int
    completed: int
    failed: int


class BatchUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class Batch(TypedDict):
    id: str
    object: Literal["batch"]
    model: str
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str]
    status: Status
    output_file_id: str | None
    error_file_id: str | None
    errors: Errors | None
    request_counts: Counts
    usage: BatchUsage
    created_at: int
    expires_at: int
    in_progress_at: int | None
    finalizing_at: int | None
    cancelling_at: int | None
    completed_at: int | None
    failed_at: int | None
    expired_at: int | None
    cancelled_at: int | None
