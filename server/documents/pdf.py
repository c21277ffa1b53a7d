"""The pages of a PDF."""

import math
import re

import pypdfium2
from PIL import Image
from pypdfium2 import raw

from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Detail, Size
from sightserve.server.documents.orders import long_side

SCREEN_SCALE = 96 / 72  # pixels to a point when a viewer shows a page at 100%
_OBJECT_START = re.compile(rb"\d \d{1,5} obj\b")


class Pdf:
    def __init__(self, data: bytes, detail: Detail) -> None:
        self._detail = detail
        # A file that was saved by appending, and then cut, would open as it was before, with fewer pages.
        if (end := data.rfind(b"%%EOF")) > 0 and _OBJECT_START.search(data, end):
            raise EOFError
        try:
            self._document = pypdfium2.PdfDocument(data)
        except pypdfium2.PdfiumError as error:
            if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                message = "The PDF is locked. Save a copy without its password."
                raise RequestError(message, code="document_locked") from error
            raise
        if self._document.get_formtype() == raw.FORMTYPE_XFA_FULL:  # its pages only say to get another viewer
            message = "The PDF is a dynamic XFA form, which cannot be drawn. Print it to a plain PDF."
            raise RequestError(message, code="invalid_document")
        self._document.init_forms()  # or what was typed into them may be missing

    def __len__(self) -> int:
        return len(self._document)

    def size(self, index: int) -> Size:
        width, height = (math.ceil(side * self._scale(index)) for side in self._document.get_page_size(index))
        return width, height

    def picture(self, index: int) -> Image.Image:
        page = self._document[index]
        picture: Image.Image = page.render(self._scale(index), rev_byteorder=True).to_pil()
        if picture.getextrema() == ((255, 255),) * 3:  # PDFium leaves out a scan that it cannot decode
            for scan in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
                scan.get_bitmap()
        page.close()
        return picture

    def close(self) -> None:
        self._document.close()

    def _scale(self, index: int) -> float:
        """Scanning apps state any size for their paper, so a fixed DPI would not do."""
        # A hair short, since sizes are rounded up.
        scale: float = (long_side(self._detail) - 1e-3) / max(self._document.get_page_size(index))
        return min(scale, SCREEN_SCALE) if self._detail == "original" else scale
