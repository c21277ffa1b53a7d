"""The family of plain text models, which the others extend."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from sightserve.engines.contract import ChatFormat, PictureTokens
from sightserve.engines.errors import RequestError
from sightserve.engines.families import llama3
from sightserve.engines.families.templates import read_template
from sightserve.engines.families.tool_syntax import tool_syntax_of
from sightserve.engines.model_files import GENAI_CONFIG, read_json
from sightserve.engines.pictures import open_picture
from sightserve.engines.prompt import Detail, Modality, Prompt, Size, Text
from sightserve.engines.tiles import Layout, TokenisedPrompt
from sightserve.engines.vocabulary import Vocabulary


@dataclass(frozen=True)
class TowerSpec:
    """A family's vision network, as sizes and the names of tensors in its checkpoints."""

    prefix: str
    tile_size: int
    patch_size: int
    num_layers: int  # those that run
    num_heads: int
    activation: str
    norm_eps: float
    merge: int  # this many patches a side are joined into one token
    projector: tuple[str, ...]  # linear layers, with exact GELU between them
    class_token: str | None = None
    first_norm: str | None = None
    last_norm: str | None = None
    separators: tuple[str, ...] = ()  # learnt vectors, projected and returned after each tile's own rows


class Family:
    modalities: frozenset[Modality] = frozenset()
    decoder_prefix, head_name = "model", "lm_head"
    stop_tokens: tuple[str, ...] = ()  # besides those that the checkpoint names
    opening_ids: tuple[int, ...] = ()  # start the prompt
    restarts_after_image = False  # whether text after an image is tokenised as a prompt of its own
    answers_after_space = False

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.folder = folder
        self.config = config

    def decoder_config(self) -> dict[str, Any]:
        return self.config

    def tower(self) -> TowerSpec | None:
        return None

    def image_settings(self, optional: bool = False) -> dict[str, Any]:
        """transformers 5 saves them among the processor's, and earlier releases in a file of their own."""
        nested = read_json(self.folder / "processor_config.json", optional=True).get("image_processor")
        return nested or read_json(self.folder / "preprocessor_config.json", optional)

    def picture_tokens(self) -> PictureTokens:
        return _no_tokens

    def lay_out(self, picture: Image.Image, detail: Detail, by_tile: bool) -> Layout:
        raise RequestError("This model takes no images.", "messages")

    def lay_out_file(self, data: bytes, name: str, detail: Detail, by_tile: bool = True) -> Layout:
        return self.lay_out(open_picture(data, name), detail, by_tile)

    def template(self) -> str:
        return read_template(self.folder)

    def tokenizer_definition(self) -> dict[str, Any]:
        return read_json(self.folder / "tokenizer.json")

    def chat_format(self) -> ChatFormat:
        own = ChatFormat(self.template(), self._named_tokens())
        own = replace(own, tool_syntax=tool_syntax_of(own, self.folder))
        return llama3.in_place_of(own) or own

    def vocabulary(self, size: int) -> Vocabulary:
        stops: list[int | str] = [
            *self.stop_tokens,
            *llama3.STOP_TOKENS,
            self._named_tokens().get("eos_token", ""),
        ]
        for settings in (
            self.config,
            read_json(self.folder / "generation_config.json", optional=True),
            read_json(self.folder / GENAI_CONFIG, optional=True).get("model", {}),
        ):
            if (ids := settings.get("eos_token_id")) is not None:
                stops += ids if isinstance(ids, list) else [ids]
        return Vocabulary(self.folder, self.tokenizer_definition(), size, stops)

    def tokenise(
        self, prompt: Prompt, vocabulary: Vocabulary, layouts: Iterator[Layout] | None = None
    ) -> TokenisedPrompt:
        """Without a layout for each picture, they are laid out here, by tile."""
        result, stretches = TokenisedPrompt(), [Text("")]

        def end_text() -> None:
            if stretches and (self.restarts_after_image or not result.spans):
                result.tokens += [*self.opening_ids, *vocabulary.encode(stretches)]
            elif stretches:
                result.tokens += vocabulary.encode_after_token(stretches)
            stretches.clear()

        for piece in prompt.pieces():
            if isinstance(piece, Text):
                stretches.append(piece)
                continue
            for item in (
                next(layouts) if layouts else self.lay_out_file(piece.data, "A picture", piece.detail)
            ):
                if isinstance(item, str):
                    stretches.append(Text(item))
                else:
                    end_text()
                    result.add_span(item)
        end_text()
        return result

    def _named_tokens(self) -> dict[str, str]:
        settings = read_json(self.folder / "tokenizer_config.json", optional=True)
        tokens = {name: settings.get(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
        return {name: t["content"] if isinstance(t, dict) else t for name, t in tokens.items() if t}


def _no_tokens(size: Size, detail: Detail) -> int:
    return 0
