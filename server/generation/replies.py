"""The parts of a reply that more than one API has."""

from typing import NotRequired

from typing_extensions import TypedDict

from sightserve.engines.contract import Logprob, TokenLogprobs
from sightserve.server.generation.answers import Answers, Ending
from sightserve.server.generation.confidence import Confidence
from sightserve.server.generation.options import StreamOptions

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Alternative(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class PromptDetails(TypedDict):
    cached_tokens: int
    image_tokens: int
    text_tokens: int


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Heading(TypedDict):
    id: str
    created: int
    model: str
    system_fingerprint: str


class WithUsage(TypedDict):
    usage: NotRequired[CompletionUsage | None]


class WithConfidence(TypedDict):
    field_confidence: NotRequired[Confidence]


def heading_of(answers: Answers, prefix: str) -> Heading:
    return {
        "id": f"{prefix}-{answers.id}",
        "created": answers.created,
        "model": answers.model,
        "system_fingerprint": answers.fingerprint,
    }


def usage_of(answers: Answers) -> CompletionUsage:
    usage = answers.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "image_tokens": usage.image_tokens,
            "text_tokens": usage.prompt_tokens - usage.image_tokens,
        },
    }


def usage_in_chunk(answers: Answers, options: StreamOptions) -> WithUsage:
    """For every chunk but the last."""
    if not options.include_usage:
        return {}
    return {"usage": usage_of(answers) if options.continuous_usage_stats else None}


def confidence_of(ending: Ending) -> WithConfidence:
    return {} if ending.confidence is None else {"field_confidence": ending.confidence}


def token_logprobs(entries: list[TokenLogprobs]) -> list[TokenLogprob]:
    return [
        {**_alternative(chosen), "top_logprobs": list(map(_alternative, best))} for chosen, best, _ in entries
    ]


def _alternative(entry: Logprob) -> Alternative:
    return {
        "token": entry.token.decode(errors="backslashreplace"),
        "logprob": max(entry.value, LOWEST_LOGPROB),
        "bytes": list(entry.token),
    }
