"""What the accuracy check asks. Calibration sees none of it."""

import random
from importlib import resources

from PIL import Image, ImageDraw, ImageFont

from sightserve.engines.chat_template import Parts
from sightserve.engines.preparation.samples import SIZE, as_media
from sightserve.engines.prompt import Media, Modality

_QUESTIONS = """Why do the seasons change?
Write a polite email that moves a meeting to Thursday.
Write a JavaScript function that counts the vowels in a word.
How do I repair a flat bicycle tyre?
Who built the pyramids of Giza, and how?
A train covers 180 km in 2.5 hours. Work out its speed step by step.
Name four musical instruments and say how each is played.
Tell a story about a fox who finds a key."""
_WORDS = (
    "account balance charge delivery each from goods invoice notice order payment shall supplier term within"
)


def questions() -> list[Parts]:
    return [[question] for question in _QUESTIONS.splitlines()]


def pictures() -> list[Parts]:
    # Photograph by Rachel Michetti, CC0, from scikit-image's sample data.
    photo = resources.files(__package__).joinpath("coffee.jpg").read_bytes()
    return [
        [Media(Modality.IMAGE, photo, "low"), "Describe this photograph in detail."],
        [as_media(dark_screenshot(0)), "Describe everything on this screen."],
        [as_media(small_print(0)), "Transcribe this page."],
        [as_media(dark_screenshot(1)), "List the rows of the table."],
    ]


def dark_screenshot(seed: int, size: tuple[int, int] = (SIZE, SIZE)) -> Image.Image:
    rng, screen = random.Random(seed), Image.new("RGB", size, "#0d1117")
    draw, font = ImageDraw.Draw(screen), ImageFont.load_default(18)
    draw.rectangle((0, 0, size[0], 48), "#21262d")
    draw.text((16, 14), "Dashboard     Orders     Settings", "white", font)
    for top in range(72, size[1] - 40, 44):
        draw.text((16, top), f"{rng.choice(_WORDS.split()).title()} {rng.randrange(1000)}", "#c9d1d9", font)
        colour = rng.choice(["#238636", "#da3633", "#1f6feb"])
        draw.rounded_rectangle((200, top, 200 + rng.randint(20, size[0] - 220), top + 22), 6, colour)
    return screen


def small_print(seed: int, size: tuple[int, int] = (SIZE, SIZE)) -> Image.Image:
    rng, page = random.Random(seed), Image.new("RGB", size, "#f6f4ee")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(11)
    for number, top in enumerate(range(10, size[1] - 12, 13), 1):
        words = " ".join(rng.choices(_WORDS.split(), k=size[0] // 48))
        draw.text((10, top), f"{number}. {words.capitalize()}.", "#222", font)
    return page
