"""A document's pages, as a process of the sandbox measures and draws them."""

import io
from contextlib import closing
from typing import Protocol

from PIL import Image

from sightserve.engines.errors import RequestError
from sightserve.engines.pictures import open_picture
from sightserve.engines.prompt import Size
from sightserve.engines.sandbox import allow
from sightserve.server.documents.orders import SECONDS_PER_PAGE, Order, Pages
from sightserve.server.documents.pdf import Pdf
from sightserve.server.documents.tiff import Tiff

MAX_PAGES = 1000
MAX_DRAWN_BYTES = 512 << 20
MAX_UNPACKED_PIXELS = 20_000_000  # packing a page takes longer than drawing it, so only long files pay for it
PREVIEW_PAGES, PREVIEW_SIZE = 8, (1024, 1024)


class Paged(Protocol):
    def __len__(self) -> int: ...

    def size(self, index: int) -> Size: ...

    def picture(self, index: int) -> Image.Image: ...


def pages_for(order: Order) -> Pages:
    if (kind := order.kind) not in ("PDF", "TIFF"):
        picture = open_picture(order.data, "The file")
        return Pages([picture.size], [_preview(picture)])
    try:
        opened = Pdf(order.data, order.detail) if kind == "PDF" else Tiff(order.data, MAX_PAGES)
        with closing(opened):
            if len(opened) > MAX_PAGES:
                raise RequestError(f"The {kind} has more than {MAX_PAGES:,} pages.", code="too_many_pages")
            return _pages(opened, order)
    except RequestError:
        raise
    except Exception as error:  # each decoder has its own ways to fail
        message = f"The {kind} is damaged or cut short, or of a kind that cannot be read."
        raise RequestError(message, code="invalid_document") from error


def _pages(document: Paged, order: Order) -> Pages:
    pages = Pages([document.size(index) for index in range(len(document))], [])
    wanted = {"measure": 0, "draw": MAX_PAGES, "preview": PREVIEW_PAGES}[order.task]
    num_pixels = sum(width * height for width, height in pages.sizes)
    kind = "BMP" if len(document) == 1 or num_pixels <= MAX_UNPACKED_PIXELS else "PNG"
    for index in range(min(len(document), wanted)):
        allow(SECONDS_PER_PAGE)
        picture = document.picture(index)
        allow(SECONDS_PER_PAGE)
        pages.files.append(
            _preview(picture) if order.task == "preview" else saved(picture, kind, compress_level=1)
        )
        if sum(map(len, pages.files)) > MAX_DRAWN_BYTES:
            message = f"The pages come to more than {MAX_DRAWN_BYTES >> 20} MB as pictures. Split the file."
            raise RequestError(message, code="image_too_large")
    return pages


def _preview(picture: Image.Image) -> bytes:
    picture.thumbnail(PREVIEW_SIZE)
    return saved(picture, "JPEG", quality=85)


def saved(picture: Image.Image, kind: str, **options: int) -> bytes:
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
