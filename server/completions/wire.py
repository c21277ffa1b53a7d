"""The request as clients send it."""

from pydantic import Field, StrictInt

from sightserve.server.generation.options import MAX_TOP_LOGPROBS, Options
from sightserve.server.wire import Many


class CompletionRequest(Options):
    prompt: str | Many[str] | Many[StrictInt] | Many[Many[StrictInt]]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
