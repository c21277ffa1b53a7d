"""Runs a model's own processor on the start of a prompt, without letting it see what users typed."""

import copy
import logging
import secrets
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import Encoding, Tokenizer

from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Text
from sightserve.engines.vocabulary import Vocabulary

log = logging.getLogger(__name__)


class Processed(NamedTuple):
    stretches: list[Text]  # with each marker replaced by the markup of its media
    inputs: dict[str, Any]  # the model's, for the tokens through the last control token


def process(
    processor: Any, vocabulary: Vocabulary, stretches: list[Text], is_document: bool, **media: Any
) -> Processed:
    """The inputs stop at a control token, since no text that follows can change how that much is split."""
    processor = copy.copy(processor)  # requests are prepared on several threads
    processor.tokenizer = copy.copy(processor.tokenizer)
    backend = processor.tokenizer._tokenizer = _Backend(processor.tokenizer.backend_tokenizer, vocabulary)
    text = backend.hide_typed(stretches)
    inputs = processor(text=[text], add_special_tokens=is_document, return_tensors="pt", **media)
    return Processed(backend.stretches, dict(inputs))


def refusal_of_media(cause: Exception) -> RequestError:
    log.debug("Media were refused: %r", cause)
    message = "The model cannot take these media. One of them may be too small or too thin."
    return RequestError(message, "messages", "invalid_media")


class _Backend:
    """Puts the typed text back, and uses our vocabulary.

    It takes the place of the `Tokenizer` inside transformers' own, whose work is all in `encode_batch`.
    """

    truncation = padding = None
    encode_special_tokens = False

    def __init__(self, original: Tokenizer, vocabulary: Vocabulary) -> None:
        self.stretches: list[Text] = []
        self._original, self._vocabulary = original, vocabulary
        self._mark = secrets.token_hex(8)
        self._hidden: list[Text] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def hide_typed(self, stretches: list[Text]) -> str:
        self._hidden = stretches
        mark = self._mark
        return "".join(f"{mark}{n}{mark}" if s.typed else s.text for n, s in enumerate(stretches))

    def encode_batch(self, texts: list[str], add_special_tokens: bool, **_: Any) -> list["_Encoding"]:
        (text,) = texts
        parts = enumerate(text.split(self._mark))
        self.stretches = [self._hidden[int(part)] if place % 2 else Text(part) for place, part in parts]
        ids = self._vocabulary.encode(self.stretches, add_special_tokens)
        while ids and ids[-1] not in self._vocabulary.control_ids:
            ids.pop()
        return [_Encoding(ids, text, self._original)]


class _Encoding:
    """As much of `tokenizers.Encoding` as transformers reads."""

    n_sequences = 1

    def __init__(self, ids: list[int], text: str, original: Tokenizer) -> None:
        self.ids, self.type_ids, self.attention_mask = ids, [0] * len(ids), [1] * len(ids)
        self._text, self._original = text, original

    def char_to_token(self, *place: int) -> int | None:
        """Right for the length of a picture's markup, which is what processors measure with it."""
        return self._with_stand_ins.char_to_token(*place)

    @cached_property
    def _with_stand_ins(self) -> Encoding:
        return self._original.encode(self._text)
