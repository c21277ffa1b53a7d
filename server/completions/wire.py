"""The request as clients send it."""

from pydantic import Field, StrictInt

from sightserve.server.generation.options import MAX_TOP_LOGPROBS, Options


class CompletionRequest(Options):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
