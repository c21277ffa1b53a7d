"""A prompt to tokens and a bundle of the processor's tensors. Files are decoded in the sandbox."""

import hashlib
import threading
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any

from PIL import Image

from sightserve.engines.contract import PictureTokens
from sightserve.engines.errors import RequestError
from sightserve.engines.picture_intake import PictureIntake, named, while_wanted
from sightserve.engines.pictures import open_at
from sightserve.engines.prompt import Media, Modality, Prompt, Text
from sightserve.engines.recent import Recent
from sightserve.engines.tiles import Bundle, Floats, Token, TokenisedPrompt
from sightserve.engines.transformers.family import GeneralFamily
from sightserve.engines.transformers.processing import Processed, process, refusal_of_media
from sightserve.engines.vocabulary import Vocabulary

# A processor takes all of a prompt's media at once, at their full size.
PROMPTS_AT_ONCE = 2
MAX_SOUNDS = 64
MAX_PIXELS = 128_000_000  # at the size that the processor is given


class ProcessorIntake(PictureIntake):
    family: GeneralFamily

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
            sum(
                family.costs[piece.modality].extra_tokens
                for piece in head.pieces()
                if isinstance(piece, Media)
            ),
            lambda: fetch(lambda: True).inputs,  # not held, or a queue of requests would fill the memory
        )
        # Text may see media that follow it, so prompts must differ from the start if their bundles do.
        return TokenisedPrompt([digest, *(digest if n in media_ids else n for n in ids[1:])], bundle=bundle)

    def decode(self, prompt: Prompt, is_wanted: Callable[[], bool]) -> dict[str, Any]:
        """The prompt's media, as arguments for the processor."""
        arguments: dict[str, Any] = {}
        if pictures := self._pictures(prompt, is_wanted):
            arguments["images"] = [pictures]
        if sounds := self._sounds(prompt, is_wanted):
            arguments |= {"audio": sounds, "sampling_rate": self.family.listener.sampling_rate}
        return arguments

    def with_markers(self, prompt: Prompt) -> list[Text]:
        markers = self.family.chat_format().markers
        return [Text(markers[p.modality]) if isinstance(p, Media) else p for p in prompt.pieces()]

    def _counter(self) -> PictureTokens:
        """Some processors spend less on a picture among others than they say for one alone."""
        return lambda size, detail: self.family.count_picture(size, detail) // 2

    def _pictures(self, prompt: Prompt, is_wanted: Callable[[], bool]) -> list[Image.Image]:
        pictures: list[Image.Image] = []
        for blob_id, name in while_wanted(named(prompt, Modality.IMAGE), is_wanted):
            pictures.append(
                self._run(partial(open_at, prompt.blobs[blob_id], name, prompt.details[blob_id]), name)
            )
            if sum(picture.width * picture.height for picture in pictures) > MAX_PIXELS:
                message = (
                    f"This model takes {MAX_PIXELS:,} pixels at most in one request. Ask for less 'detail'."
                )
                raise RequestError(message, "messages", "image_too_large")
        return pictures

    def _sounds(self, prompt: Prompt, is_wanted: Callable[[], bool]) -> list[Floats]:
        if len(blobs := named(prompt, Modality.AUDIO)) > MAX_SOUNDS:
            raise RequestError(
                f"A request may have {MAX_SOUNDS} sounds at most.", "messages", "too_many_sounds"
            )
        sounds = []
        for blob_id, name in while_wanted(blobs, is_wanted):
            from sightserve.engines.sounds import open_sound  # needs an extra

            rate = self.family.listener.sampling_rate
            call = partial(open_sound, prompt.blobs[blob_id], name, rate, self.family.most_samples)
            sounds.append(self._run(call, name, Modality.AUDIO))
        return sounds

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
            except (ArithmeticError, RuntimeError, ValueError) as error:
                raise refusal_of_media(error) from error
        self._processed.put(key, processed, sum(getattr(x, "nbytes", 0) for x in processed.inputs.values()))
        return processed


def _split_after_media(prompt: Prompt) -> tuple[Prompt, list[Text]]:
    """At the first typed text after the last media, so that their closing markup stays with them."""
    pieces = list(prompt.pieces())
    end = max(place for place, piece in enumerate(pieces, 1) if isinstance(piece, Media))
    rest = [piece for piece in pieces[end:] if isinstance(piece, Text)]
    markup = list(takewhile(lambda piece: not piece.typed, rest))
    return Prompt.join([*pieces[:end], *markup]), rest[len(markup) :]
