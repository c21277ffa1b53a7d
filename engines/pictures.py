"""Image files to upright RGB pixels, and pixels to tiles."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from sightserve.engines.errors import RequestError

# Left to itself, Pillow also opens formats that run programs, such as EPS.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF")
MAX_PIXELS = 80_000_000
# By EXIF orientation. Pillow's `exif_transpose` also rewrites all other tags, and fails on untidy ones.
_UPRIGHT: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_picture(data: bytes, name: str) -> Image.Image:
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        picture.load()
        turn = _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation))
        return _as_rgb(picture if turn is None else picture.transpose(turn))
    except UnidentifiedImageError as error:
        message = f"{name} is not in a supported format ({', '.join(FORMATS)})."
        raise RequestError(message, "messages", "invalid_image_format") from error
    except Image.DecompressionBombError as error:
        raise RequestError(
            f"{name} has over {MAX_PIXELS:,} pixels.", "messages", "image_too_large"
        ) from error
    except Exception as error:  # each decoder has its own ways to fail
        raise RequestError(f"{name} is damaged or cut short.", "messages", "image_parse_error") from error


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I;16"):
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))  # `convert` would clip
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def cut_tiles(canvas: NDArray[np.uint8], size: int) -> list[list[NDArray[np.uint8]]]:
    """[height, width, 3] to a grid of crops, each [1, size, size, 3]."""
    height, width, _ = canvas.shape
    return [
        [canvas[None, top : top + size, left : left + size] for left in range(0, width, size)]
        for top in range(0, height, size)
    ]
