"""What the server asks of a drawing process."""

import re
from typing import Literal, NamedTuple

from PIL import TiffImagePlugin

from sightserve.engines.prompt import Detail, Size

Kind = Literal["PDF", "TIFF", "picture"]
Task = Literal["measure", "draw", "preview"]
SECONDS_PER_PAGE = 10
# Viewers allow a kilobyte before the header. Pictures and archives that merely hold one have zeros there.
_PDF_START = re.compile(rb"[^\0]{0,1024}%PDF-")


class Order(NamedTuple):
    task: Task
    data: bytes
    detail: Detail


class Pages(NamedTuple):
    sizes: list[Size]
    files: list[bytes]  # none to measure, each page whole to draw, small JPEGs of the first few to preview


def carry_out(order: Order) -> Pages:
    from sightserve.server.documents.pages import pages_for  # only the sandbox loads the decoders

    return pages_for(order)


def kind_of(data: bytes) -> Kind:
    if data.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return "TIFF"
    return "PDF" if _PDF_START.match(data) else "picture"
