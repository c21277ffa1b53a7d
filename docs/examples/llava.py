"""LLaVA 1.5 as a native family: a CLIP tower that sees one square crop, before a Llama decoder."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from sightserve.engines.contract import ChatFormat, PictureTokens
from sightserve.engines.families.base import Family, TowerSpec
from sightserve.engines.prompt import Detail, Modality, Size
from sightserve.engines.tiles import Layout, PixelScale, Span, Tile


class Llava(Family):
    modalities = frozenset({Modality.IMAGE})
    decoder_prefix, head_name = "language_model.model", "language_model.lm_head"
    opening_ids = (1,)
    answers_after_space = True  # the prompt ends in "ASSISTANT:"

    def decoder_config(self) -> dict[str, Any]:
        return dict(self.config["text_config"])

    def chat_format(self) -> ChatFormat:
        return replace(super().chat_format(), takes_parts=True)

    def tower(self) -> TowerSpec:
        vision = self.config["vision_config"]
        return TowerSpec(
            prefix="vision_tower",
            tile_size=vision["image_size"],
            patch_size=vision["patch_size"],
            num_layers=vision["num_hidden_layers"] - 1,  # the last one is not used
            num_heads=vision["num_attention_heads"],
            activation="quick_gelu",
            norm_eps=1e-5,
            merge=1,
            projector=("multi_modal_projector.linear_1", "multi_modal_projector.linear_2"),
            class_token="embeddings.class_embedding",
            first_norm="pre_layrnorm",
        )

    def picture_tokens(self) -> PictureTokens:
        return partial(_num_tokens, self.tower())

    def lay_out(self, picture: Image.Image, detail: Detail, by_tile: bool) -> Layout:
        tower, settings = self.tower(), self.image_settings()
        side = tower.tile_size
        width, height = (side * length // min(picture.size) for length in picture.size)
        left, top = (width - side) // 2, (height - side) // 2
        scaled = np.asarray(picture.resize((width, height), Image.Resampling.BICUBIC))
        crop = scaled[None, top : top + side, left : left + side]
        scale = PixelScale(tuple(settings["image_mean"]), tuple(settings["image_std"]))
        return [Span.of(Tile(crop, scale, _num_tokens(tower, picture.size, detail)))]


def _num_tokens(tower: TowerSpec, size: Size, detail: Detail) -> int:
    return (tower.tile_size // tower.patch_size) ** 2
