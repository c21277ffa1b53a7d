"""Phi-3-Vision and Phi-3.5-Vision."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sightserve.engines.contract import ChatFormat, PictureTokens
from sightserve.engines.errors import RequestError
from sightserve.engines.families.base import TowerSpec
from sightserve.engines.families.phi3 import Phi3
from sightserve.engines.pictures import cut_tiles
from sightserve.engines.prompt import Detail, Modality, Size
from sightserve.engines.tiles import Floats, Indices, Layout, PixelScale, Span, Tile

TILE_SIZE = 336
SIDE = 12  # a tile becomes SIDE x SIDE tokens
# The tower returns two separators after each tile's own rows.
ROW_END, TILES_END, ROWS_PER_TILE = SIDE**2, SIDE**2 + 1, SIDE**2 + 2

TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if messages[-1].role != 'assistant' %}<|assistant|>\n{% endif %}"
)


class Phi3Vision(Phi3):
    modalities = frozenset({Modality.IMAGE})
    opening_ids = (1,)
    restarts_after_image = True

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        # Microsoft's ONNX folders have no such file; the defaults are what their own runtime uses.
        settings = self.image_settings(optional=True)
        self.num_crops: int = settings.get("num_crops", 16)
        self._scale = PixelScale(
            tuple(settings.get("image_mean", (0.48145466, 0.4578275, 0.40821073))),
            tuple(settings.get("image_std", (0.26862954, 0.26130258, 0.27577711))),
        )

    def chat_format(self) -> ChatFormat:
        return ChatFormat(TEMPLATE, after_image="\n")

    def tower(self) -> TowerSpec:
        root = "model.vision_embed_tokens"
        return TowerSpec(
            prefix=f"{root}.img_processor.vision_model",
            tile_size=TILE_SIZE,
            patch_size=14,
            num_layers=25 + self.config.get("img_processor", {}).get("layer_idx", -2),  # CLIP has 25 states
            num_heads=16,
            activation="quick_gelu",
            norm_eps=1e-5,
            merge=2,
            projector=(f"{root}.img_projection.0", f"{root}.img_projection.2"),
            class_token="embeddings.class_embedding",
            first_norm="pre_layrnorm",  # misspelt so in the checkpoints
            separators=(f"{root}.sub_GN", f"{root}.glb_GN"),
        )

    def picture_tokens(self) -> PictureTokens:
        return functools.partial(_num_tokens, self.num_crops)

    def lay_out(self, picture: Image.Image, detail: Detail, by_tile: bool) -> Layout:
        canvas = np.asarray(draw_canvas(picture, self.num_crops, detail))
        grid = cut_tiles(canvas, TILE_SIZE)
        overview = _shrink(_shrink(canvas, axis=0), axis=1)[None]
        # Tokens run along the canvas's rows, across tiles; the overview comes last.
        band_rows = _reading_order(len(grid[0]))
        overview_rows = np.append(TILES_END, _reading_order(1))
        if not by_tile:
            crops = np.concatenate([overview, *(crop for band in grid for crop in band)])
            num_rows = _num_tokens(self.num_crops, picture.size, detail)
            return [Span.of(Tile(crops, self._scale, num_rows, (canvas.shape[0], canvas.shape[1])))]
        bands = [Span([Tile(crop, self._scale, ROWS_PER_TILE) for crop in band], band_rows) for band in grid]
        return [*bands, Span([Tile(overview, self._scale, ROWS_PER_TILE)], overview_rows)]


def draw_canvas(picture: Image.Image, num_crops: int, detail: Detail = "auto") -> Image.Image:
    """Scale the picture to its grid of tiles, and centre it on white."""
    if picture.width < picture.height:
        flip = Image.Transpose.TRANSPOSE
        return draw_canvas(picture.transpose(flip), num_crops, detail).transpose(flip)
    width, height = _fitted(picture.size, num_crops, detail)
    padding = -height % TILE_SIZE
    canvas = Image.new("RGB", (width, height + padding), "white")
    canvas.paste(picture.resize((width, height), Image.Resampling.BILINEAR), (0, padding // 2))
    return canvas


def _fitted(size: Size, num_crops: int, detail: Detail) -> Size:
    """The long and the short side, on the longest grid of at most `num_crops` tiles."""
    ratio, num_crops = max(size) / min(size), 1 if detail == "low" else num_crops
    length = max(n for n in range(1, num_crops + 1) if n * math.ceil(n / ratio) <= num_crops)
    if detail == "original":
        length = min(length, math.ceil(max(size) / TILE_SIZE))
    short_side = int(TILE_SIZE * length / ratio)  # in floats, as the model's own processor rounds
    if not short_side:
        message = f"An image {ratio:.0f} times as long as it is wide is too thin for this model."
        raise RequestError(message, "messages", "image_too_small")
    return TILE_SIZE * length, short_side


def _num_tokens(num_crops: int, size: Size, detail: Detail) -> int:
    long, short = (math.ceil(side / TILE_SIZE) for side in _fitted(size, num_crops, detail))
    columns, bands = (short, long) if size[0] < size[1] else (long, short)
    return bands * len(_reading_order(columns)) + 1 + len(_reading_order(1))


def _reading_order(num_tiles: int) -> Indices:
    """The rows of tiles that stand side by side, line by line, with a separator after each line."""
    cells = np.arange(SIDE**2).reshape(SIDE, SIDE)
    lines = [cells + tile * ROWS_PER_TILE for tile in range(num_tiles)]
    return np.hstack([*lines, np.full((SIDE, 1), ROW_END)]).ravel()


def _shrink(pixels: NDArray[np.uint8] | Floats, axis: int) -> Floats:
    """Resample one axis to a tile as torch's bicubic does: unlike Pillow's, it does not antialias."""
    size, a = pixels.shape[axis], -0.75
    centres = (np.arange(TILE_SIZE) + 0.5) * size / TILE_SIZE - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)[:, None]  # [4, TILE_SIZE]
    x = np.abs(taps - centres)
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4))
    samples = np.moveaxis(pixels, axis, 0)[taps.clip(0, size - 1)]  # [4, TILE_SIZE, other axis, 3]
    mixed: Floats = (samples * weights.astype(np.float32)[:, :, None, None]).sum(axis=0)
    return np.moveaxis(mixed, 0, axis)
