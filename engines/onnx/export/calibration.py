"""How large each input channel of the tower's layers gets, measured on pictures drawn for the purpose."""

import random
import string

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from tqdm import tqdm

from sightserve.engines.families.base import Family, TowerSpec
from sightserve.engines.tiles import Span
from sightserve.engines.torch.cpu_kernels import kernels_for
from sightserve.engines.torch.kernels import Linear
from sightserve.engines.torch.tower import Tower
from sightserve.engines.torch.weights import Weights

SIZE = 512


def measure_input_peaks(family: Family, spec: TowerSpec, weights: Weights) -> list[Tensor]:
    """An entry for each linear layer of the tower's transformer, in the order they are built and run."""
    tower = Tower(spec, weights, kernels_for(torch.float32, torch.device("cpu")))
    peaks: dict[torch.nn.Module, Tensor] = {}

    def note(layer: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        peak = inputs[0].abs().amax((0, 1))
        peaks[layer] = torch.maximum(peaks.get(layer, peak), peak)

    for layer in tower.transformer.modules():
        if isinstance(layer, Linear):
            layer.register_forward_pre_hook(note)
    for picture in tqdm(_pictures(), desc="Calibrating", unit="picture"):
        span = next(item for item in family.lay_out(picture, "low", by_tile=True) if isinstance(item, Span))
        tower(torch.from_numpy(span.tiles[0].pixel_values()))
    return list(peaks.values())


def _pictures() -> list[Image.Image]:
    rng = random.Random(0)
    return [
        _page(rng, "white", "black", 13),
        _page(rng, "ivory", "dimgray", 56),
        _page(rng, "#181c24", "lightskyblue", 22),
        _shapes(rng, Image.new("RGB", (SIZE, SIZE), "white")),
        _clouds(rng),
        _shapes(rng, _clouds(rng)),
    ]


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
