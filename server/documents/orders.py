"""What the server asks of a drawing process."""

from typing import Literal, NamedTuple

from PIL import TiffImagePlugin

from sightserve.engines.prompt import Detail, Size

Kind = Literal["PDF", "TIFF", "picture"]
SECONDS_PER_PAGE = 10


class Order(NamedTuple):
    task: Literal["measure", "draw", "preview"]
    data: bytes
    detail: Detail


class Pages(NamedTuple):
    sizes: list[Size]
    files: list[bytes]  # none to measure, each page whole to draw, small JPEGs of the first few to preview


def kind_of(data: bytes) -> Kind:
    if data.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return "TIFF"
    return "PDF" if b"%PDF-" in data[:1029] else "picture"  # viewers allow a kilobyte before the header
