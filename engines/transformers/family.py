"""A family that learns its chat format, tokens and media from the checkpoint's processor."""

import inspect
import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from sightserve.engines.chat_template import ChatTemplate, Turn
from sightserve.engines.contract import ChatFormat, PictureTokens
from sightserve.engines.errors import RequestError, StartupError
from sightserve.engines.extras import has_av
from sightserve.engines.families.base import Family
from sightserve.engines.model_files import read_json
from sightserve.engines.pictures import size_at
from sightserve.engines.prompt import BREAK, Detail, Media, Modality, Size
from sightserve.engines.transformers.checkpoint import check_type, load_processor
from sightserve.engines.transformers.picture_counts import PictureCounts
from sightserve.engines.vocabulary import Vocabulary

ENCODER_CONFIGS = {Modality.IMAGE: "vision_config", Modality.AUDIO: "audio_config"}
MAX_SOUND_SECONDS = 300  # where the processor names no limit
ANSWER = "An answer"
TURNS: list[Turn] = [("user", ["A question"]), ("assistant", [ANSWER]), ("user", ["Another"])]


class Cost(NamedTuple):
    """Of one picture or sound."""

    num_tokens: int  # of the sample that was measured
    extra_tokens: int  # KV beyond those


class GeneralFamily(Family):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, read_json(folder / "config.json"))
        check_type(self.config.get("model_type"))
        self.processor = load_processor(folder, self.config["model_type"])
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.listener: Any = getattr(self.processor, "_audio_processor", None)
        self._vocabularies: dict[int, Vocabulary] = {}
        self._format = self._learn_format()
        self.modalities = frozenset(self._format.markers)
        if Modality.AUDIO in self.modalities and not has_av():
            raise StartupError("This model takes sound, which needs PyAV. Install sightserve[media].")
        self.costs = dict.fromkeys(self.modalities, Cost(0, 0))  # until the model has shown them

        template = ChatTemplate(self._format)
        opening, dialogue = (template.write(turns).text.replace(BREAK, "") for turns in (TURNS[:1], TURNS))
        self.answers_after_space = dialogue.startswith(f"{opening} {ANSWER}")
        after_answer = dialogue.partition(ANSWER)[2].lstrip()
        specials = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self.stop_tokens = tuple(name for name in specials if after_answer.startswith(name))

    def chat_format(self) -> ChatFormat:
        return self._format

    def vocabulary(self, size: int) -> Vocabulary:
        if size not in self._vocabularies:
            self._vocabularies[size] = super().vocabulary(size)
        return self._vocabularies[size]

    def template(self) -> str:
        """A few processors hold theirs in their class."""
        held = self.processor.chat_template
        return held if isinstance(held, str) else super().template()

    def tokenizer_definition(self) -> dict[str, Any]:
        """transformers' classes build their own pipelines, which need not be that of tokenizer.json."""
        if not (backend := getattr(self.tokenizer, "backend_tokenizer", None)):
            raise StartupError(f"{self.folder} has no tokenizer that the tokenizers library can read.")
        definition: dict[str, Any] = json.loads(backend.to_str())
        return definition

    def is_document(self, text: str) -> bool:
        """Whether the tokenizer adds its opening token, as it does in the processor's own chat calls."""
        opening = self.tokenizer.bos_token
        return self.processor is not self.tokenizer and not (opening and text.startswith(opening))

    @cached_property
    def media_ids(self) -> frozenset[int]:
        ids = [*self.processor.image_token_ids, *self.processor.audio_token_ids]
        ids += [self.config.get("image_token_index"), self.config.get("image_token_id")]
        return frozenset(token_id for token_id in ids if token_id is not None)

    @cached_property
    def most_samples(self) -> int:
        """The processor's window, beyond which it would cut a sound off."""
        length = inspect.signature(self.listener).parameters.get("max_length")
        windows = getattr(self.listener, "n_samples", None), length and length.default
        usual: int = MAX_SOUND_SECONDS * self.listener.sampling_rate
        return next((window for window in windows if isinstance(window, int)), usual)

    def picture_tokens(self) -> PictureTokens:
        if Modality.IMAGE not in self.modalities:
            return super().picture_tokens()
        return PictureCounts.sampling(self.count_picture)

    def count_picture(self, size: Size, detail: Detail) -> int:
        width, height = size_at(size, detail)
        count, extra_tokens = self.costs[Modality.IMAGE]
        with suppress(AttributeError, TypeError, ValueError):  # not all processors can tell from a size
            (count,) = self.processor._get_num_multimodal_tokens([(height, width)]).num_image_tokens
        return int(count) + extra_tokens

    def _learn_format(self) -> ChatFormat:
        own = replace(
            super().chat_format(),
            takes_parts=self.processor is not self.tokenizer,
            sees_all_pictures=not self.config.get("text_config", {}).get("cross_attention_layers"),
        )
        # Some templates drop a system message that is a string. Others print its parts as Python writes them.
        if _can_write(as_string := replace(own, takes_system_parts=False), [("system", ["A rule"]), *TURNS]):
            own = as_string
        markers = {
            kind: marker
            for kind, marker in self._offered_markers().items()
            if _can_write(replace(own, markers={kind: marker}), [("user", [Media(kind, b""), "A question"])])
        }
        return replace(own, markers=markers)

    def _offered_markers(self) -> dict[Modality, str]:
        """Of the media that both the processor and the model have a place for."""
        takers = {
            Modality.IMAGE: getattr(self.processor, "image_processor", None),
            Modality.AUDIO: self.listener,
        }
        return {
            kind: str(marker)
            for kind, taker in takers.items()
            if taker and self.config.get(ENCODER_CONFIGS[kind], {}) is not None
            if (marker := getattr(self.processor, f"{kind.lower()}_token", None))
        }

    def _named_tokens(self) -> dict[str, str]:
        return {name: str(token) for name, token in self.tokenizer.special_tokens_map.items()}


def _can_write(chat_format: ChatFormat, turns: list[Turn]) -> bool:
    try:
        ChatTemplate(chat_format).write(turns)
    except RequestError:
        return False
    return True
