"""A prompt to tokens and a bundle of the processor's tensors. Files are decoded in the sandbox."""

import hashlib
import logging
import threading
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any

from sightserve.engines.contract import PictureTokens
from sightserve.engines.errors import RequestError, cancelled
from sightserve.engines.picture_intake import PictureIntake, named
from sightserve.engines.pictures import open_at
from sightserve.engines.prompt import Media, Modality, Prompt, Text
from sightserve.engines.recent import Recent
from sightserve.engines.tiles import Bundle, Token, TokenisedPrompt
from sightserve.engines.transformers.family import GeneralFamily
from sightserve.engines.transformers.processing import Processed, process
from sightserve.engines.vocabulary import Vocabulary

# A processor takes all of a prompt's media at once, at their full size.
PROMPTS_AT_ONCE = 2
MAX_SOUNDS = 64
MAX_SOUND_SECONDS = 600  # where the processor names no limit

log = logging.getLogger(__name__)


class ProcessorIntake(PictureIntake):
    family: GeneralFamily
    max_pixels = 400_000_000

    def __init__(self, family: GeneralFamily, cache_bytes: int) -> None:
        super().__init__(family, by_tile=False)
        self._processed = Recent[Processed](cache_bytes)
        self._turns_to_process = threading.Semaphore(PROMPTS_AT_ONCE)

    def warm_up(self) -> None:
        """The model's proof has done that."""

    def tokenise_text(self, prompt: Prompt, vocabulary: Vocabulary) -> list[Token]:
        stretches = [piece for piece in prompt.pieces() if isinstance(piece, Text)]
        return [*vocabulary.encode(stretches, self.family.is_document(prompt.text))]

    def tokenise(
        self, prompt: Prompt, vocabulary: Vocabulary, scope: str, is_wanted: Callable[[], bool]
    ) -> TokenisedPrompt:
        if not prompt.blobs:
            return TokenisedPrompt(self.tokenise_text(prompt, vocabulary))
        family, (head, tail) = self.family, _split_after_media(prompt)
        digest = hashlib.sha256(repr((head.text, head.typed_ranges)).encode()).digest()
        fetch = partial(self._fetch, head, vocabulary, (scope, digest))
        stretches, inputs = fetch(is_wanted)
        ids = vocabulary.encode([*stretches, *tail], family.is_document(prompt.text))
        length, media_ids = inputs["input_ids"].shape[1], family.media_ids
        bundle = Bundle(
            length,
            sum(token_id in media_ids for token_id in ids),
            sum(family.extra_tokens[piece.modality] for piece in head.pieces() if isinstance(piece, Media)),
            lambda: fetch(lambda: True).inputs,  # not held, or a queue of requests would fill the memory
        )
        # Text may see media that follow it, so prompts must differ from the start if their bundles do.
        return TokenisedPrompt([digest, *(digest if n in media_ids else n for n in ids[1:])], bundle=bundle)

    def decode(self, prompt: Prompt, is_wanted: Callable[[], bool]) -> dict[str, Any]:
        """The prompt's media, as arguments for the processor."""
        if len(prompt.blob_ids(Modality.AUDIO)) > MAX_SOUNDS:
            raise RequestError(f"A request may have {MAX_SOUNDS} sounds at most.", "messages")
        decoded: dict[Modality, list[Any]] = {Modality.IMAGE: [], Modality.AUDIO: []}
        for modality, results in decoded.items():
            for blob_id, name in named(prompt, modality):
                if not is_wanted():
                    raise cancelled()
                media = Media(modality, prompt.blobs[blob_id], prompt.details[blob_id])
                results.append(self._run(self._opening(media, name), name, modality))
        pictures, sounds = decoded.values()
        arguments: dict[str, Any] = {"images": [pictures]} if pictures else {}
        if sounds:
            arguments |= {"audio": sounds, "sampling_rate": self.family.listener.sampling_rate}
        return arguments

    def with_markers(self, prompt: Prompt) -> list[Text]:
        markers = self.family.markers
        return [Text(markers[p.modality]) if isinstance(p, Media) else p for p in prompt.pieces()]

    def _counter(self) -> PictureTokens:
        return self.family.count_picture

    def _opening(self, media: Media, name: str) -> Callable[[], Any]:
        if media.modality == Modality.IMAGE:
            return partial(open_at, media.data, name, media.detail)
        from sightserve.engines.sounds import open_sound  # needs an extra

        rate = self.family.listener.sampling_rate
        # A processor would cut off what is beyond its window.
        most_samples = getattr(self.family.listener, "n_samples", MAX_SOUND_SECONDS * rate)
        return partial(open_sound, media.data, name, rate, most_samples)

    def _fetch(
        self, head: Prompt, vocabulary: Vocabulary, key: tuple[str, bytes], is_wanted: Callable[[], bool]
    ) -> Processed:
        if processed := self._processed.get(key):
            return processed
        family = self.family
        with self._turns_to_process:
            media, is_document = self.decode(head, is_wanted), family.is_document(head.text)
            try:
                processed = process(
                    family.processor, vocabulary, self.with_markers(head), is_document, **media
                )
            except ValueError as error:
                log.debug("The processor refused a prompt: %s", error)
                message = "The model's processor refuses these media. One may be too small, thin or short."
                raise RequestError(message, "messages", "invalid_media") from error
        self._processed.put(key, processed, sum(getattr(x, "nbytes", 0) for x in processed.inputs.values()))
        return processed


def _split_after_media(prompt: Prompt) -> tuple[Prompt, list[Text]]:
    """At the first typed text after the last media, so that their closing markup stays with them."""
    pieces = list(prompt.pieces())
    end = max(place for place, piece in enumerate(pieces, 1) if isinstance(piece, Media))
    rest = [piece for piece in pieces[end:] if isinstance(piece, Text)]
    markup = list(takewhile(lambda piece: not piece.typed, rest))
    return Prompt.join([*pieces[:end], *markup]), rest[len(markup) :]
