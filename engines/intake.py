"""All the work on a request that can be done, and can fail, before it joins the step loop."""

from collections.abc import Callable, Iterable

from sightserve.engines.contract import Accepted, ModelInfo, RawPrompt, Request
from sightserve.engines.decoding.choice import Choice, start_choices
from sightserve.engines.decoding.opening import Writing
from sightserve.engines.errors import RequestError, too_long
from sightserve.engines.picture_intake import PictureIntake
from sightserve.engines.prompt import Modality, Prompt, Text
from sightserve.engines.runner import Traits
from sightserve.engines.tiles import TokenisedPrompt


class Intake:
    def __init__(self, pictures: PictureIntake, traits: Traits) -> None:
        self.pictures, family = pictures, pictures.family
        context_length = traits.limits.context_length
        vocabulary = family.vocabulary(traits.vocab_size)
        self._writing = Writing(
            vocabulary, context_length, vocabulary.adds_space or family.answers_after_space, traits.arrays
        )
        self.info = ModelInfo(
            traits.fingerprint,
            context_length,
            traits.limits.num_slots,
            family.modalities,
            family.chat_format(),
            family.picture_tokens(),
        )

    def prepare(
        self, request: Request, is_wanted: Callable[[], bool] = lambda: True
    ) -> tuple[Accepted, list[Choice]]:
        self._check_ids(request.sampling.logit_bias, "logit_bias")
        self._check_ids(request.stopping.token_ids, "stop_token_ids")
        if isinstance(request.prompt, Prompt):
            prompt, param = self._tokenise(request.prompt, request.cache_scope, is_wanted), "messages"
        else:
            prompt, param = self._tokenise_raw(request.prompt), "prompt"
        total, in_images = len(prompt.tokens), prompt.num_image_tokens
        if not total:
            raise RequestError("The prompt is empty.", param)
        self._check_length(total - in_images, in_images + prompt.extra_tokens, param)
        return Accepted(total, in_images), start_choices(request, prompt, self._writing)

    def _tokenise(self, prompt: Prompt, scope: str, is_wanted: Callable[[], bool]) -> TokenisedPrompt:
        vocabulary = self._writing.vocabulary
        if len(prompt.blob_ids()) > 1:
            text = self.pictures.tokenise_text(prompt, vocabulary)
            self._check_length(len(text), self.pictures.count_tokens(prompt, scope), "messages")
        return self.pictures.tokenise(prompt, vocabulary, scope, is_wanted)

    def _check_length(self, in_text: int, in_images: int, param: str) -> None:
        if in_text + in_images >= (limit := self._writing.context_length):
            kind = "media" if Modality.AUDIO in self.info.modalities else "images"
            size = f"at least {in_text + in_images} ({in_text} of text, {in_images} of {kind})"
            raise too_long(limit, f"The prompt takes {size}, which leaves no room for an answer.", param)

    def _tokenise_raw(self, prompt: RawPrompt) -> TokenisedPrompt:
        vocabulary = self._writing.vocabulary
        if isinstance(prompt, str):
            prompt = vocabulary.encode([Text(prompt, typed=True)], as_document=True)
        self._check_ids(prompt, "prompt")
        return TokenisedPrompt([*prompt])

    def _check_ids(self, token_ids: Iterable[int], param: str) -> None:
        size = self._writing.vocabulary.size
        for token_id in token_ids:
            if not 0 <= token_id < size:
                raise RequestError(f"Token {token_id} is outside the vocabulary of {size}.", param)
