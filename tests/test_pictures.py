"""Pictures as people save them reach the model as a clean PNG would."""

import base64
import struct
from pathlib import Path

import numpy as np
import openai
import pytest
from PIL import ExifTags, Image, ImageOps
from receipts import draw_receipt
from serving import content, file_bytes, image, noise, text

from sightserve.engines.pictures import open_picture

CLEAN = noise(40, 20).convert("L").convert("RGB")
CLEAN.paste("white", (0, 0, 10, 10))
GREY = CLEAN.convert("L")
BLACK_AND_WHITE = GREY.convert("1")
SHADES = np.asarray(GREY).astype(np.uint16)
LOSSLESS_HEIC = {"quality": -1, "chroma": 444, "matrix_coefficients": 0}


def seen(puppet, part):
    """The pixels that the engine takes from a request with that part."""
    puppet.says()
    puppet.ask([part], max_tokens=1)
    (blob,) = puppet.requests[0].prompt.blobs.values()
    return open_picture(blob, "it")


def see_through(mode):
    picture = CLEAN.convert("RGBA")
    picture.paste((0, 0, 0, 0), (0, 0, 10, 10))
    return picture.convert(mode)


def keyed_out(shades, key):
    shades = shades.copy()
    shades[:10, :10] = key
    return Image.fromarray(shades)


def with_clear_index():
    picture = GREY.convert("P")
    picture.paste(0, (0, 0, 10, 10))
    assert not (SHADES == 0).any()
    return picture


SAVED = {
    "RGBA PNG": file_bytes(see_through("RGBA")),
    "grey PNG with alpha": file_bytes(see_through("LA")),
    "palette PNG with a clear index": file_bytes(with_clear_index(), transparency=0),
    "16-bit PNG": file_bytes(Image.fromarray(SHADES * 257)),
    "16-bit PNG with a clear shade": file_bytes(keyed_out(SHADES * 257, 1), transparency=1),
    "animated PNG": file_bytes(CLEAN, save_all=True, append_images=[noise(40, 20)]),
    "GIF with a clear index": file_bytes(with_clear_index(), "GIF", transparency=0),
    "animated GIF": file_bytes(GREY, "GIF", save_all=True, append_images=[noise(40, 20)]),
    "animated WebP": file_bytes(CLEAN, "WEBP", lossless=True, save_all=True, append_images=[noise(40, 20)]),
    "RGBA WebP": file_bytes(see_through("RGBA"), "WEBP", lossless=True),
    "BMP": file_bytes(CLEAN, "BMP"),
    "palette BMP": file_bytes(GREY.convert("P"), "BMP"),
    "HEIC": file_bytes(CLEAN, "HEIF", **LOSSLESS_HEIC),
    "RGBA HEIC": file_bytes(see_through("RGBA"), "HEIF", **LOSSLESS_HEIC),
    "TIFF": file_bytes(CLEAN, "TIFF"),
    "BigTIFF": file_bytes(CLEAN, "TIFF", big_tiff=True),
    "LZW TIFF with alpha": file_bytes(see_through("RGBA"), "TIFF", compression="tiff_lzw"),
    "palette TIFF": file_bytes(GREY.convert("P"), "TIFF", compression="packbits"),
    "CMYK TIFF": file_bytes(CLEAN.convert("CMYK"), "TIFF", compression="tiff_adobe_deflate"),
    "CMYK TIFF with a stale profile": file_bytes(CLEAN.convert("CMYK"), "TIFF", icc_profile=b"stale"),
    "16-bit TIFF": file_bytes(Image.fromarray(SHADES * 257), "TIFF"),
    "big-endian TIFF": file_bytes(Image.fromarray((SHADES * 257).astype(">u2")), "TIFF"),
    "16-bit TIFF where 0 is white": file_bytes(Image.fromarray(~(SHADES * 257)), "TIFF", tiffinfo={262: 0}),
    "32-bit TIFF": file_bytes(Image.fromarray(SHADES.astype(np.int32) * 257), "TIFF"),
    "GIF that speaks of a PDF": file_bytes(GREY, "GIF", comment=b"%PDF-1.4"),
    "float TIFF": file_bytes(Image.fromarray(SHADES / np.float32(255)), "TIFF"),
}


@pytest.mark.parametrize("name", SAVED)
def test_lossless_files_give_the_very_same_pixels(puppet, name):
    assert seen(puppet, image(SAVED[name])).tobytes() == CLEAN.tobytes()


@pytest.mark.parametrize(("kind", "options"), [("PNG", {}), ("BMP", {}), ("TIFF", {"compression": "group4"})])
def test_one_bit(puppet, kind, options):
    data = file_bytes(BLACK_AND_WHITE, kind, **options)
    assert seen(puppet, image(data)).tobytes() == BLACK_AND_WHITE.convert("RGB").tobytes()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_every_exif_orientation(puppet, kind, orientation):
    stored = noise(4, 2).resize((64, 32), Image.Resampling.BICUBIC)
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    data = file_bytes(stored, kind, exif=stored.getexif().tobytes())
    picture, upright = seen(puppet, image(data)), ImageOps.exif_transpose(stored)
    assert picture.size == upright.size
    assert np.abs(np.asarray(picture, int) - np.asarray(upright)).mean() < 6


def test_untidy_exif_still_turns_the_picture():
    tags = [(ExifTags.Base.Orientation, 3, 1, b"\6\0\0\0"), (ExifTags.Base.XResolution, 2, 3, b"72\0\0")]
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + b"".join(struct.pack("<HHI4s", *tag) for tag in tags) + bytes(4)
    assert open_picture(file_bytes(noise(40, 20), "JPEG", exif=exif), "it").size == (20, 40)


def test_inks_are_read_by_their_profile(puppet):
    """In this profile, only the black ink shows."""
    ramp, corners = bytes(range(256)), bytes([255, 128, 128, 0, 128, 128] * 8)  # Lab at the corners of CMYK
    matrix = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat)
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + matrix + 4 * ramp + corners + 3 * ramp
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    data = file_bytes(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", icc_profile=profile)
    assert min(seen(puppet, image(data)).getpixel((0, 0))) > 250


def test_a_fax_gets_square_pixels(puppet):
    data = file_bytes(BLACK_AND_WHITE, "TIFF", compression="group3", dpi=(204, 98))
    assert seen(puppet, image(data)).size == (40, 42)


def test_sloppy_data_urls(puppet):
    data = SAVED["BMP"] + b"\xfb\xff"
    digits = base64.b64encode(data).decode()
    assert digits.endswith("=") and "+" in digits
    for url in [
        f"data:application/octet-stream;base64,{digits}",
        f" DATA:image/jpg;charset=utf-8; BASE64, {digits.rstrip('=')}\n",
        f"data:;base64,{base64.encodebytes(data).decode()}".replace("\n", "\r\n"),
        f"data:image/png;base64,{base64.urlsafe_b64encode(data).decode()}",
        f"data:image/png;base64,{digits.replace('+', '%2B').replace('=', '%3D')}",
    ]:
        assert seen(puppet, {"type": "image_url", "image_url": url}).tobytes() == CLEAN.tobytes()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF", "HEIF", "TIFF"])
def test_a_file_that_is_cut_short_is_refused(puppet, kind):
    data = file_bytes(noise(128, 128), kind)
    with pytest.raises(openai.BadRequestError, match="damaged or cut short"):
        puppet.ask([image(data[: len(data) * 2 // 3])])


@pytest.mark.parametrize("size", [(1, 1), (384, 9000), (9000, 2)])
@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("detail", ["auto", "original", "low"])
def test_odd_shapes_take_the_tokens_that_were_foreseen(puppet, size, kind, detail):
    reply = puppet.ask([image(file_bytes(Image.new("L", size), kind), detail)], max_tokens=1)
    assert reply.usage.prompt_tokens_details.image_tokens == puppet.info.picture_tokens(size, detail)


def test_lossy_files_give_the_same_answer(server):
    photo, fields = draw_receipt(3)  # which the model reads firmly, since the largest file gets other tiles
    schema = (Path(__file__).parents[1] / "docs/examples/receipt.schema.json").read_text()
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    files = [
        file_bytes(photo),
        file_bytes(photo.convert("CMYK"), "JPEG", quality=90),
        file_bytes(photo, "MPO", save_all=True, append_images=[noise(40, 20)]),
        file_bytes(
            photo.rotate(90, expand=True), "HEIF", exif=sideways.tobytes(), enc_params={"preset": "ultrafast"}
        ),
        file_bytes(photo, "AVIF", speed=10),
        file_bytes(photo.resize((6000, 8000)), "JPEG"),
    ]
    question = text("Give the store, date and total of this receipt as JSON.")
    answers = {
        content(server.ask([image(data, "original"), question], {"guided_json": schema}, max_tokens=60))
        for data in files
    }
    (answer,) = answers
    assert fields["total"] in answer
