"""All the work on a request that can be done, and can fail, before it joins the step loop."""

from sightserve.engines.contract import Accepted, ModelInfo, Request
from sightserve.engines.decoding.choice import Choice, Writing, start_choices
from sightserve.engines.errors import RequestError
from sightserve.engines.families.base import Family
from sightserve.engines.runner import Traits


class Intake:
    def __init__(self, family: Family, traits: Traits) -> None:
        self._family = family
        self._by_tile = traits.encodes_by_tile
        context_length = traits.limits.context_length
        vocabulary = family.vocabulary(traits.vocab_size)
        self._writing = Writing(
            vocabulary, context_length, vocabulary.adds_space or family.answers_after_space
        )
        self.info = ModelInfo(traits.fingerprint, context_length, family.modalities, family.chat_format())

    def prepare(self, request: Request) -> tuple[Accepted, list[Choice]]:
        vocabulary, limit = self._writing.vocabulary, self._writing.context_length
        named_ids = {"logit_bias": request.sampling.logit_bias, "stop_token_ids": request.stopping.token_ids}
        for param, token_ids in named_ids.items():
            for token_id in token_ids:
                if not 0 <= token_id < vocabulary.size:
                    raise RequestError(
                        f"Token {token_id} is outside the vocabulary of {vocabulary.size}.", param
                    )

        prompt = self._family.tokenise(request.prompt, vocabulary, self._by_tile, limit, request.cache_scope)
        total, in_images = len(prompt.tokens), prompt.num_image_tokens
        if not total:
            raise RequestError("The messages make an empty prompt.", "messages")
        if total >= limit:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens. The messages take at least {total} "
                f"({total - in_images} of text, {in_images} of images), which leaves no room for an answer.",
                "messages",
                "context_length_exceeded",
            )
        return Accepted(total, in_images), start_choices(request, prompt, self._writing)
