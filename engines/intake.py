"""All the work on a request that can be done, and can fail, before it joins the step loop."""

from collections.abc import Iterable

from sightserve.engines.contract import Accepted, ModelInfo, Request
from sightserve.engines.decoding.choice import Choice, start_choices
from sightserve.engines.decoding.opening import Writing
from sightserve.engines.errors import RequestError
from sightserve.engines.families.base import Family
from sightserve.engines.prompt import Prompt, Text
from sightserve.engines.runner import Traits
from sightserve.engines.tiles import TokenisedPrompt


class Intake:
    def __init__(self, family: Family, traits: Traits) -> None:
        self._family = family
        self._by_tile = traits.encodes_by_tile
        context_length = traits.limits.context_length
        vocabulary = family.vocabulary(traits.vocab_size)
        self._writing = Writing(
            vocabulary, context_length, vocabulary.adds_space or family.answers_after_space
        )
        self.info = ModelInfo(
            traits.fingerprint,
            context_length,
            family.modalities,
            family.chat_format(),
            family.picture_tokens(),
        )

    def prepare(self, request: Request) -> tuple[Accepted, list[Choice]]:
        self._check_ids(request.sampling.logit_bias, "logit_bias")
        self._check_ids(request.stopping.token_ids, "stop_token_ids")
        prompt, limit = self._tokenise(request), self._writing.context_length
        total, in_images = len(prompt.tokens), prompt.num_image_tokens
        param = "messages" if isinstance(request.prompt, Prompt) else "prompt"
        if not total:
            raise RequestError("The prompt is empty.", param)
        if total >= limit:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens. The prompt takes at least {total} "
                f"({total - in_images} of text, {in_images} of images), which leaves no room for an answer.",
                param,
                "context_length_exceeded",
            )
        return Accepted(total, in_images), start_choices(request, prompt, self._writing)

    def _tokenise(self, request: Request) -> TokenisedPrompt:
        prompt, vocabulary, limit = request.prompt, self._writing.vocabulary, self._writing.context_length
        if isinstance(prompt, Prompt):
            return self._family.tokenise(prompt, vocabulary, self._by_tile, limit, request.cache_scope)
        if isinstance(prompt, str):
            prompt = vocabulary.encode([Text(prompt, typed=True)], as_document=True)
        self._check_ids(prompt, "prompt")
        return TokenisedPrompt([*prompt])

    def _check_ids(self, token_ids: Iterable[int], param: str) -> None:
        size = self._writing.vocabulary.size
        for token_id in token_ids:
            if not 0 <= token_id < size:
                raise RequestError(f"Token {token_id} is outside the vocabulary of {size}.", param)
