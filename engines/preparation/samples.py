"""Pictures and text for calibration, made up to span what users bring."""

import io
import random
import string

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sightserve.engines.prompt import Media, Modality

SIZE = 512
QUESTION = "Here are some notes of mine. Could you tidy them up, and add what you can?"
ANSWER = """The harbour office opens at 7:30 on weekdays. Boats longer than 12 metres must book a berth, and
their owners should bring proof of insurance. Is there anything else you would like to know?

A glacier moves because its own weight deforms the ice. In summer, meltwater speeds it up.

1. **Wash** the rice twice.
2. Simmer it for 15 minutes, then leave it covered.

{"invoice": "A-20417", "paid": false, "lines": [{"item": "Cable, 2 m", "price": 8.95}]}

def mean(values):
    return sum(values) / len(values)

The picture shows two children flying a red kite on a beach, with grey cliffs in the background.
"Look out!" she cried, but he had already let go. La gare se trouve à côté du marché. Vielen Dank!"""


def pictures() -> list[Image.Image]:
    rng = random.Random(0)
    return [
        _page(rng, "ivory", "dimgray", 56),
        _shapes(rng, _clouds(rng)),
        _page(rng, "white", "black", 13),
        _page(rng, "#181c24", "lightskyblue", 22),
        _shapes(rng, Image.new("RGB", (SIZE, SIZE), "white")),
        _clouds(rng),
    ]


def as_media(picture: Image.Image) -> Media:
    file = io.BytesIO()
    picture.save(file, "BMP")
    return Media(Modality.IMAGE, file.getvalue(), "low")


def _page(rng: random.Random, paper: str, ink: str, font_size: int) -> Image.Image:
    page = Image.new("RGB", (SIZE, SIZE), paper)
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(font_size)
    symbols = 3 * string.ascii_lowercase + string.ascii_uppercase + 2 * string.digits + ".,:-/" + 20 * " "
    for top in range(font_size, SIZE, 2 * font_size):
        draw.text((24, top), "".join(rng.choices(symbols, k=rng.randint(4, 70))), ink, font)
    return page


def _shapes(rng: random.Random, background: Image.Image) -> Image.Image:
    draw = ImageDraw.Draw(background)
    for shape in 9 * (draw.rectangle, draw.ellipse):
        left, top = rng.randrange(SIZE), rng.randrange(SIZE)
        shape((left, top, left + rng.randint(8, 200), top + rng.randint(8, 200)), tuple(rng.randbytes(3)))
    return background


def _clouds(rng: random.Random) -> Image.Image:
    """Noise at every scale, weaker as it gets finer, as in photographs."""
    sides = [4, 8, 16, 32, 64, 128, 256]
    layers = [Image.frombytes("RGB", (n, n), rng.randbytes(3 * n * n)).resize((SIZE, SIZE)) for n in sides]
    mixed = np.average([np.asarray(layer) for layer in layers], axis=0, weights=[n**-0.7 for n in sides])
    return Image.fromarray((2 * mixed - 128).clip(0, 255).astype(np.uint8))
