"""A completion request to a job."""

from dataclasses import replace
from typing import cast

from sightserve.engines.contract import RawPrompt
from sightserve.engines.errors import RequestError
from sightserve.server.completions.wire import CompletionRequest
from sightserve.server.generation.constraints import constraint_of
from sightserve.server.generation.jobs import Job, check_confidence
from sightserve.server.generation.options import MAX_CHOICES
from sightserve.server.generation.requests import blank_request

DEFAULT_MAX_TOKENS = 16


def translate(body: CompletionRequest) -> Job:
    check_confidence(blank := blank_request(body, constraint_of(body), body.logprobs, DEFAULT_MAX_TOKENS))
    is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    prompts = cast(list[RawPrompt], [body.prompt] if is_one else body.prompt)
    if len(prompts) * body.n > MAX_CHOICES:
        raise RequestError(f"The prompts times 'n' come to more than {MAX_CHOICES} choices.", "prompt")
    return Job([replace(blank, prompt=prompt, starts_at="text") for prompt in prompts])
