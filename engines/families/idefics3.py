"""Idefics3, the architecture of SmolVLM."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sightserve.engines.contract import ChatFormat, PictureTokens
from sightserve.engines.errors import StartupError
from sightserve.engines.families.base import Family, TowerSpec
from sightserve.engines.pictures import cut_tiles
from sightserve.engines.prompt import Detail, Modality, Size
from sightserve.engines.tiles import Layout, PixelScale, Span, Tile

BOUNDARY = "<fake_token_around_image>"


@dataclass(frozen=True)
class Grid:
    tile_size: int
    longest_edge: int
    splits: bool
    rows_per_tile: int

    def sizes(self, size: Size, detail: Detail) -> tuple[Size, Size | None]:
        """What a picture is scaled to, and then stretched to if it is to be cut into tiles."""
        target = size
        if detail in ("auto", "high") or (detail == "original" and max(size) > self.longest_edge):
            size = _scaled(size, self.longest_edge)
            target = _with_long_edge(size, _whole_tiles(max(size), self.tile_size))
        if not self.splits or detail == "low" or max(size) <= self.tile_size:
            return size, None
        return size, (_whole_tiles(target[0], self.tile_size), _whole_tiles(target[1], self.tile_size))

    def num_tokens(self, size: Size, detail: Detail) -> int:
        width, height = self.sizes(size, detail)[1] or (0, 0)
        return (width * height // self.tile_size**2 + 1) * self.rows_per_tile


class Idefics3(Family):
    modalities = frozenset({Modality.IMAGE})
    decoder_prefix = "model.text_model"
    stop_tokens = ("<end_of_utterance>",)
    answers_after_space = True  # the prompt ends in "Assistant:"

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        settings = self.image_settings()
        self._tile_size: int = settings["max_image_size"]["longest_edge"]
        self._filter = Image.Resampling(settings.get("resample", Image.Resampling.LANCZOS))
        self._scale = PixelScale(tuple(settings["image_mean"]), tuple(settings["image_std"]))
        tower = self.tower()
        self._grid = Grid(
            self._tile_size,
            longest_edge=settings["size"]["longest_edge"],
            splits=settings.get("do_image_splitting", True),
            rows_per_tile=(self._tile_size // tower.patch_size // tower.merge) ** 2,
        )

    def chat_format(self) -> ChatFormat:
        return replace(super().chat_format(), takes_parts=True)

    def decoder_config(self) -> dict[str, Any]:
        return dict(self.config["text_config"])

    def tower(self) -> TowerSpec:
        vision = self.config["vision_config"]  # saved without the values that equal transformers' defaults
        return TowerSpec(
            prefix="model.vision_model",
            tile_size=self._tile_size,
            patch_size=vision.get("patch_size", 32),
            num_layers=vision.get("num_hidden_layers", 12),
            num_heads=vision.get("num_attention_heads", 16),
            activation=vision.get("hidden_act", "gelu_pytorch_tanh"),
            norm_eps=vision.get("layer_norm_eps", 1e-6),
            merge=self.config.get("scale_factor", 2),
            projector=("model.connector.modality_projection.proj",),
            last_norm="post_layernorm",
        )

    def picture_tokens(self) -> PictureTokens:
        return self._grid.num_tokens

    def lay_out(self, picture: Image.Image, detail: Detail, by_tile: bool) -> Layout:
        if not by_tile:
            raise StartupError("An Idefics3 vision graph must take one tile at a time.")
        size, layout = self._tile_size, Layout()
        scaled, canvas = self._grid.sizes(picture.size, detail)
        if scaled != picture.size:  # `resize` would copy it
            picture = picture.resize(scaled, self._filter)
        if canvas:
            picture = picture.resize(canvas, self._filter)
            for row, band in enumerate(cut_tiles(np.asarray(picture), size), 1):
                for column, crop in enumerate(band, 1):
                    layout += [f"{BOUNDARY}<row_{row}_col_{column}>", self._span(crop)]
                layout.append("\n")
            layout.append("\n")
        overview = np.asarray(picture.resize((size, size), self._filter))[None]
        return [*layout, f"{BOUNDARY}<global-img>", self._span(overview), BOUNDARY]

    def _span(self, crop: NDArray[np.uint8]) -> Span:
        return Span.of(Tile(crop, self._scale, self._grid.rows_per_tile))


def _with_long_edge(size: Size, edge: int) -> Size:
    """The float expressions are those of the model's own processor; others differ by a pixel at times."""
    ratio = size[0] / size[1]
    return (edge, int(edge / ratio)) if ratio >= 1 else (int(edge * ratio), edge)


def _scaled(size: Size, edge: int) -> Size:
    width, height = (
        side if side == edge else max(side + side % 2, 1) for side in _with_long_edge(size, edge)
    )
    return width, height


def _whole_tiles(length: int, tile: int) -> int:
    return max(math.ceil(length / tile), 1) * tile
