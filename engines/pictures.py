"""Image files to upright RGB pixels, and pixels to tiles."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Detail, Size

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

# Left to itself, Pillow also opens formats that run programs, such as EPS.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF", "HEIF")
KNOWN = "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, HEIC, PDF"  # the server has turned two of them into pages
MAX_PIXELS = 80_000_000
LONGEST_SIDES = {"low": 512, "auto": 2048, "high": 2048}
MAX_ASPECT = 200  # processors that scale a picture by its short side would make a thinner one huge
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
    with _opened(data, name) as picture:
        return upright_rgb(picture)


def open_at(data: bytes, name: str, detail: Detail) -> Image.Image:
    """For a processor that has no notion of detail."""
    picture = open_picture(data, name)
    if max(picture.size) > MAX_ASPECT * min(picture.size):
        message = f"{name} is over {MAX_ASPECT} times as long as it is wide, which this model cannot take."
        raise RequestError(message, "messages", "invalid_media")
    size = size_at(picture.size, detail)
    return picture if size == picture.size else picture.resize(size, Image.Resampling.LANCZOS)


def size_at(size: Size, detail: Detail) -> Size:
    return shrunk(size, LONGEST_SIDES.get(detail, math.inf))


def shrunk(size: tuple[float, float], longest: float) -> Size:
    scale = min(longest / max(size), 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def measure_pictures(files: dict[str, bytes]) -> list[Size]:
    """As stored, before any rotation. The files come by their names."""
    sizes = []
    for name, data in files.items():
        with _opened(data, name) as picture:
            sizes.append(picture.size)
    return sizes


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[Image.Image]:
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
        check_size(picture.size, name)
        yield picture
    except RequestError:
        raise
    except UnidentifiedImageError as error:
        message = f"{name} is not in a supported format ({KNOWN}), or is damaged or cut short."
        raise RequestError(message, "messages", "invalid_image_format") from error
    except Image.DecompressionBombError as error:
        raise _too_large(name) from error
    except Exception as error:  # each decoder has its own ways to fail
        raise RequestError(f"{name} is damaged or cut short.", "messages", "image_parse_error") from error


def check_size(size: Size, name: str = "A page") -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise _too_large(name)


def _too_large(name: str) -> RequestError:
    return RequestError(f"{name} has over {MAX_PIXELS:,} pixels.", "messages", "image_too_large")


def upright_rgb(picture: Image.Image, depth: int = 16) -> Image.Image:
    """`depth` is the number of bits that count, in a picture of two bytes a pixel."""
    picture.load()
    turn = _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation))
    if picture.mode.startswith(("I", "F")):
        picture = _in_one_byte(picture, depth)
    elif picture.mode == "CMYK" and picture.info.get("icc_profile"):
        picture = _from_inks(picture)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    if picture.mode != "RGB":
        picture = picture.convert("RGB")
    return picture if turn is None else picture.transpose(turn)


def _in_one_byte(picture: Image.Image, depth: int) -> Image.Image:
    """Pillow's `convert` would clip all but the darkest shades to white."""
    values = np.asarray(picture)
    if picture.mode.startswith("I;16"):
        shades = values >> (depth - 8)
    else:  # floats and wide integers do not say which value is white
        values = np.nan_to_num(values)
        brightest = values.max()
        white = next((usual for usual in (1, 255, 65535, 2**32) if brightest <= usual), brightest)
        shades = np.rint(values.clip(0) * np.float32(255 / white))
    if "transparency" in picture.info:
        shades[values == picture.info["transparency"]] = 255
    return Image.fromarray(shades.astype(np.uint8))


def _from_inks(picture: Image.Image) -> Image.Image:
    try:
        profile, screen = io.BytesIO(picture.info["icc_profile"]), ImageCms.createProfile("sRGB")
        intent, flags = ImageCms.Intent.RELATIVE_COLORIMETRIC, ImageCms.Flags.BLACKPOINTCOMPENSATION
        return ImageCms.profileToProfile(picture, profile, screen, intent, "RGB", flags=flags) or picture
    except ImageCms.PyCMSError:  # editors leave an RGB profile behind when they convert
        return picture


def cut_tiles(canvas: NDArray[np.uint8], size: int) -> list[list[NDArray[np.uint8]]]:
    """[height, width, 3] to a grid of crops, each [1, size, size, 3]."""
    height, width, _ = canvas.shape
    return [
        [canvas[None, top : top + size, left : left + size] for left in range(0, width, size)]
        for top in range(0, height, size)
    ]
